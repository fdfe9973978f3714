-- Measures how busy two CPU devices are in a rollout, in several ways, by turns.
--
--   npplua tests/real/rollout_bench.lua [MODEL]
local Trace = require "npp.report.trace"
local npp = require "npp"
local tables = require "npp.tables"

local ROWS, TOKENS, TURNS = 64, 32, 3

local model = npp.load(arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct", {
  quantize = "int8",
  devices = { "cpu:0", "cpu:1" },
  tokenizer = false,
})
local prompts = {}
for i = 1, ROWS do
  prompts[i] = { i, i + 1 }
end

local USUAL = { max_new_tokens = TOKENS, do_sample = true, top_k = 0, eos_token_id = {} }
local WAYS = {
  { "relay", "auto", {} },
  { "balanced map", "balanced", {} },
  { "host's choice", "auto", { repetition_penalty = 1.1 } },
  { "rounds of 2", "auto", { micro_batch_size = ROWS // 2 } },
}

model:load_weights()
for _ = 1, TURNS do
  for _, way in ipairs(WAYS) do
    model:place(way[2])
    local trace <close> = Trace.start()
    model:generate(prompts, tables.merge(USUAL, way[3]))
    trace:close()
    local busy, speed = trace:busy(), ROWS * TOKENS / trace.seconds
    local text = "%-13s %4.0f tokens/s; busy: %2.0f%% and %2.0f%%"
    print(text:format(way[1], speed, 100 * busy["cpu:0"], 100 * busy["cpu:1"]))
  end
end
