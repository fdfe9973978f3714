-- Fine-tunes a small model, in 8 bits and on two devices, on the quotations of Debian's `fortunes`.
--
--   npplua scripts/train.lua [MODEL [OUTPUT_DIR [STEPS]]]
local npp = require "npp"

local MODEL, FALLBACK = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
local FORTUNES = { "/usr/share/games/fortunes/wisdom", "/usr/share/games/fortunes/literature" }
local PROMPT = "The secret of a good life"
local name, output_dir, steps = arg[1], arg[2] or "outputs", tonumber(arg[3]) or arg[3] or 60
---@cast steps integer npp.train refuses anything else

---A line that holds only % ends each quotation.
---@return string[]
local function read_quotations()
  local quotations = {}
  for _, path in ipairs(FORTUNES) do
    local file <close> = assert(io.open(path))
    for text in file:read("a"):gmatch "(.-)\n%%\n" do
      quotations[#quotations + 1] = text:gsub("_\b", "") -- underlining, for teletypes
    end
  end
  return quotations
end

---Two GPUs, or the only GPU, or else two halves of the processor; under mpirun, those of all ranks.
---@return string[]
local function choose_devices()
  local found = npp.devices()
  if npp.world_size > 1 then
    return found
  end
  return found[1]:find "^cuda" and { found[1], found[2] } or { "cpu:0", "cpu:1" }
end

local settings = { quantize = "int8", devices = choose_devices() }
local loaded, model, tokenizer = pcall(npp.load, name or MODEL, settings)
if not loaded then
  if name or model == "interrupted" then
    error(model, 0)
  end
  io.stderr:write(("%s\nusing %s instead\n"):format(model, FALLBACK))
  model, tokenizer = npp.load(FALLBACK, settings)
end
model:add_lora { r = 16, lora_alpha = 32, lora_dropout = 0.05 }
print(model)

local quotations = npp.data.from(read_quotations(), { tokenizer = tokenizer, max_length = 96 })
local data, held_out = quotations:split(64)

---@param moment string
local function report(moment)
  local loss = npp.evaluate({ model = model, data = held_out }).loss
  print(("\nheld-out loss %s: %.4f"):format(moment, loss))
  print(("sample %s: %s\n"):format(moment, model:generate(PROMPT, { max_new_tokens = 40 })))
end

report "before"
local summary = npp.train {
  model = model,
  data = data,
  output_dir = output_dir,
  batch_size = 16,
  max_steps = steps,
  warmup_steps = 0.1,
  learning_rate = 1e-3,
}
report "after"
local closing = "%d tokens in %.0f s; the adapter is in %s"
print(closing:format(summary.tokens, summary.seconds, output_dir))
