-- Aligns a chat model with preferences, on an NF4 base that is its own reference. DATA has the
-- columns "chosen" and "rejected", texts or chats, and perhaps "prompt". Run it again to resume.
--
--   npplua scripts/dpo.lua [DATA [MODEL [OUTPUT_DIR]]]
local npp = require "npp"

local model, tokenizer =
  npp.load(arg[2] or "HuggingFaceTB/SmolLM2-135M-Instruct", { quantize = "nf4" })
model:add_lora { r = 16, lora_alpha = 32, target_modules = "all-linear" }

local data, held_out = npp.data
  .load(arg[1] or "trl-lib/ultrafeedback_binarized", {
    tokenizer = tokenizer,
    form = "preference",
    max_length = 512,
    limit = 2000,
  })
  :split(0.1)
data:show()

local summary = npp.dpo {
  model = model,
  data = data,
  eval_data = held_out,
  output_dir = arg[3] or "outputs",
  resume = true,
  beta = 0.1,
  batch_size = 8,
  num_train_epochs = 1,
  learning_rate = 5e-5,
  warmup_ratio = 0.1,
}

local figures = assert(summary.eval)
local text = "held out: %.0f%% of the pairs are ranked right, by a mean margin of %.3f"
print(text:format(100 * figures["rewards/accuracies"], figures["rewards/margins"]))
