-- Preference and reinforcement training on GPUs.
local cuda = require "cuda.support"
local fixtures = require "support.fixtures"
local preferences = require "support.preferences"
local tiny = require "support.tiny"

it(
  "DPO, reward models, PPO and GRPO have TRL's gradients on three GPUs",
  cuda.on(cuda.several(3, 86), function()
    for _, method in ipairs { "dpo", "reward", "ppo", "grpo" } do
      preferences.assert_case(method, 2, cuda.names(3), { micro_batch_size = 2 })
    end
  end)
)

it(
  "a rollout through busy stages has the CPU's tokens",
  cuda.on(cuda.several(3, 86), function()
    local prompts = { { 5, 9, 11 }, { 7 }, { 8, 3, 60, 4, 17 }, { 44, 45 }, { 7 } }
    local settings = { max_new_tokens = 4, do_sample = true, seed = { 1, 2, 3, 4, 5 } }
    local devices = cuda.names(3)
    local near <close> = tiny.load("llama", { devices = { "cpu" } })
    local far <close> =
      tiny.load("llama", { devices = devices, device_map = fixtures.runs_on(devices) })
    assert.same(near:generate(prompts, settings), far:generate(prompts, settings))
  end)
)
