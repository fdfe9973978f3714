-- Measures how busy two CPU devices are in a rollout, as a relay and in rounds, by turns.
--
--   npplua tests/real/rollout_bench.lua [MODEL]
local Trace = require "npp.report.trace"
local npp = require "npp"

local ROWS, TOKENS, TURNS = 64, 32, 3

local model = npp.load(arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct", {
  quantize = "int8",
  devices = { "cpu:0", "cpu:1" },
  device_map = "balanced",
  tokenizer = false,
})
local prompts = {}
for i = 1, ROWS do
  prompts[i] = { i, i + 1 }
end

-- Giving a micro-batch's size makes generation go in rounds.
local WAYS = { { "relay" }, { "rounds of 2", ROWS // 2 }, { "rounds of 3", ROWS // 3 + 1 } }

model:load_weights()
for _ = 1, TURNS do
  for _, way in ipairs(WAYS) do
    local trace <close> = Trace.start()
    model:generate(prompts, {
      max_new_tokens = TOKENS,
      do_sample = true,
      top_k = 0,
      eos_token_id = {},
      micro_batch_size = way[2],
    })
    trace:close()
    local busy, speed = trace:busy(), ROWS * TOKENS / trace.seconds
    local text = "%-12s %4.0f tokens/s; busy: %2.0f%% and %2.0f%%"
    print(text:format(way[1], speed, 100 * busy["cpu:0"], 100 * busy["cpu:1"]))
  end
end
