-- Fine-tunes a chat model on dialogues, with the loss on the assistant's turns. It keeps the
-- adapter with the best held-out loss, and goes on where it stopped if it is run again.
--
--   npplua scripts/chat.lua DATA [MODEL [OUTPUT_DIR]]
--
-- DATA has a column `messages` of roles and contents, or ShareGPT's `conversations`.
local npp = require "npp"

if not arg[1] then
  io.stderr:write "usage: npplua scripts/chat.lua DATA [MODEL [OUTPUT_DIR]]\n"
  os.exit(2)
end
local source, name = arg[1], arg[2] or "HuggingFaceTB/SmolLM2-135M-Instruct"

local model, tokenizer = npp.load(name, { quantize = "nf4" })
model:add_lora { r = 16, lora_alpha = 32, lora_dropout = 0.05, target_modules = "all-linear" }

local dialogues = npp.data.load(source, { tokenizer = tokenizer, max_length = 1024 })
local data, held_out = dialogues:split(math.min(64, (#dialogues + 9) // 10))
data:show(1)

local summary = npp.train {
  model = model,
  data = data,
  output_dir = arg[3] or "outputs-chat",
  batch_size = 8,
  num_train_epochs = 3,
  learning_rate = 2e-4,
  lr_scheduler_type = "cosine",
  warmup_steps = 0.03,

  eval_data = held_out,
  eval_steps = 0.1,
  metrics = { "accuracy", "rouge" },
  generation_config = { max_new_tokens = 64 },
  load_best_model_at_end = true,
  early_stopping_patience = 3,

  save_steps = 0.1,
  save_total_limit = 2,
  resume = true,
  report_to = "tensorboard",
}
local result = summary.eval --[[@as npp.Evaluation]]
local closing = "%s: held-out loss %.4f, accuracy %.3f, ROUGE-L %.3f"
print(closing:format(summary.best_checkpoint, result.loss, result.accuracy, result.rougeL))

local question = { { role = "user", content = "What can you help me with?" } }
print(model:generate(question, { max_new_tokens = 64, return_full_text = false }))
