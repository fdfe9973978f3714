-- Fine-tunes T5 to summarize, keeps the checkpoint with the best ROUGE, and tries it with beams.
-- The data has a column of texts and one of summaries: "article" and "highlights", "dialogue" or
-- "document" and "summary", or "source" and "target".
--
--   npplua scripts/summarize_t5.lua DATA [MODEL [OUTPUT_DIR]]
local npp = require "npp"

local source = assert(arg[1], "usage: npplua scripts/summarize_t5.lua DATA [MODEL [OUTPUT_DIR]]")
local model, tokenizer = npp.load(arg[2] or "google-t5/t5-small", { quantize = "int8" })
model:add_lora { r = 16, lora_alpha = 32, lora_dropout = 0.05, target_modules = { "q", "v" } }

local all = npp.data.load(source, {
  tokenizer = tokenizer,
  prefix = "summarize: ",
  max_length = 512,
  max_target_length = 64,
})
local data, held_out = all:split(math.min(#all // 10 + 1, 200))
data:show()

local summary = npp.train {
  model = model,
  data = data,
  eval_data = held_out,
  output_dir = arg[3] or "outputs",
  num_train_epochs = 2,
  batch_size = 8,
  learning_rate = 1e-3,
  metrics = "rouge",
  eval_strategy = "epoch",
  save_strategy = "epoch",
  metric_for_best_model = "rougeL",
  load_best_model_at_end = true,
}
print(("ROUGE-1 %.3f, ROUGE-L %.3f"):format(summary.eval.rouge1, summary.eval.rougeL))

held_out:show()
local beams = { num_beams = 4, no_repeat_ngram_size = 3, max_new_tokens = 64, details = true }
print("summary: " .. model:generate(held_out:row(1).input_ids, beams).text)
