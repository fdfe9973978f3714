-- Teaches GPT-2 to write kinder film reviews, with PPO. The reward counts kind words; to use a
-- classifier instead, give reward_model = { model = npp.load(NAME), label = "POSITIVE" }.
--
--   npplua scripts/ppo.lua [MODEL [OUTPUT_DIR [SEED [STEPS]]]]
local npp = require "npp"

local seed = tonumber(arg[3]) or 1

local model, tokenizer =
  npp.load(arg[1] or "distilbert/distilgpt2", { quantize = "int8", device_map = "balanced" })
model:add_lora { r = 8, lora_alpha = 32, seed = seed }

local prompts = {}
for subject in ("movie film story acting plot cast ending music"):gmatch "%S+" do
  for _, form in ipairs { "The %s was", "This %s is", "I thought the %s", "Overall, the %s" } do
    table.insert(prompts, { prompt = form:format(subject) })
    table.insert(prompts, { prompt = "Review: " .. form:format(subject) })
  end
end
local data, held_out = npp.data.from(prompts, { tokenizer = tokenizer, form = "prompt" }):split(16)

local KIND = {}
for word in
  ([[amazing awesome beautiful best brilliant enjoyable excellent exciting fantastic fun good great
  interesting love loved nice perfect well wonderful]]):gmatch "%S+"
do
  KIND[word] = true
end

-- Each word counts once, and two are enough, so that nothing is gained by a list of them.
local function kindness(batch)
  local rewards = {}
  for i, completion in ipairs(batch.completions) do
    local seen, count = {}, 0
    for word in completion:lower():gmatch "%a+" do
      count, seen[word] = count + (KIND[word] and not seen[word] and 1 or 0), true
    end
    rewards[i] = math.min(count, 2)
  end
  return rewards
end

npp.ppo {
  model = model,
  data = data,
  eval_data = held_out,
  reward_model = kindness,
  output_dir = arg[2] or "outputs",
  seed = seed,
  max_steps = tonumber(arg[4]) or 20,
  batch_size = 32,
  per_device_eval_batch_size = 16,
  num_ppo_epochs = 2,
  response_length = 10,
  learning_rate = 2e-3,
  kl_coef = 0.1,
  eval_on_start = true,
  callbacks = {
    {
      on_log = function(run, figures)
        local line = "step %d: reward %.2f, KL %.2f"
        print(line:format(run.step, figures["objective/scores"], figures["objective/kl"]))
      end,
    },
  },
}

local function show(label)
  print(label, model:generate("The movie was", { max_new_tokens = 10 }))
end
model:disable_adapter(function()
  show "before:"
end)
show "after:"
