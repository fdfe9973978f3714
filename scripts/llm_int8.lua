-- What LLM.int8's quantized activations change in a model's results, and in its speed.
--   npplua scripts/llm_int8.lua [model] [dtype]
-- The text is Debian's fortunes. Times are the best of three turns, which the two paths alternate.
local core = require "npp.core"
local files = require "npp.files"
local npp = require "npp"

local name, dtype = arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct", arg[2]
local ROWS, LENGTH, NEW_TOKENS = 2, 256, 32

local plain, tokenizer = npp.load(name, { quantize = "int8", dtype = dtype })
local split = npp.load(name, { quantize = "int8", dtype = dtype, llm_int8_threshold = 6.0 })
local text = files.read("/usr/share/games/fortunes/literature"):sub(1, 8000):gsub("\n%%\n", "\n\n")
local ids, rows = assert(tokenizer):encode(text), {}
for i = 1, ROWS do
  local own = table.move(ids, (i - 1) * LENGTH + 1, i * LENGTH, 1, {})
  rows[i] = { input_ids = own, labels = own }
end

local expected, actual = plain:logits(rows[1].input_ids), split:logits(rows[1].input_ids)
local agreeing, best = 0, actual:argmax():tolist()
for i, id in ipairs(expected:argmax():tolist()) do
  agreeing = agreeing + (id == best[i] and 1 or 0)
end
local distance = (actual - expected):norm():item() / expected:norm():item()
print(("logits differ by %.2g of their norm"):format(distance))
print(("the top token agrees for %d of %d"):format(agreeing, LENGTH))

local works = {}
for i, model in ipairs { plain, split } do
  model:add_lora { r = 8 }
  local pipeline = npp.pipeline(model, { micro_batch_size = 1 })
  local whole = npp.pipeline(model, { micro_batch_size = ROWS })
  local report = "%s: loss %.4f with a row in each micro-batch, %.4f with all in one"
  print(report:format(i == 1 and "default" or "LLM.int8", pipeline:step(rows), whole:step(rows)))
  whole:close()
  works[i] = {
    step = function()
      pipeline:step(rows)
    end,
    generation = function()
      local limits = { min_new_tokens = NEW_TOKENS, max_new_tokens = NEW_TOKENS, do_sample = false }
      model:generate({ table.unpack(ids, 1, 8) }, limits)
    end,
  }
end

for _, work in ipairs { "step", "generation" } do
  local seconds = { math.huge, math.huge }
  for turn = 0, 5 do
    local i, start = turn % 2 + 1, core.clock()
    works[i][work]()
    seconds[i] = math.min(seconds[i], core.clock() - start)
  end
  local report = "%s in %s: %.3f s by default, %.3f s by LLM.int8, %.2f times the speed"
  print(report:format(work, plain.dtype, seconds[1], seconds[2], seconds[1] / seconds[2]))
end
