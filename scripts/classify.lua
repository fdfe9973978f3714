-- Teaches RoBERTa to classify text. DATA is a file with the columns "text" and "label", whose
-- labels may be names; without one, it is movie reviews from the Hub.
--
--   npplua scripts/classify.lua [DATA [MODEL [OUTPUT_DIR]]]
local npp = require "npp"

local source = arg[1] or "cornell-movie-review-data/rotten_tomatoes"

local model, tokenizer = npp.load(arg[2] or "FacebookAI/roberta-base", {
  task = "sequence_classification",
  id2label = npp.data.labels(source, "label"),
})
model:add_lora { r = 8, lora_alpha = 16, lora_dropout = 0.1 } -- the new head is trained whole

local data, held_out = npp.data.load(source, { tokenizer = tokenizer, max_length = 128 }):split(0.1)
data:show()
npp.train {
  model = model,
  data = data,
  eval_data = held_out,
  output_dir = arg[3] or "outputs",
  batch_size = 16,
  num_train_epochs = 3,
  learning_rate = 5e-4,
  eval_strategy = "epoch",
  save_strategy = "epoch",
  load_best_model_at_end = true,
  metric_for_best_model = "accuracy",
}

local texts = { "A warm, funny and very moving film.", "Two hours that I will never get back." }
for i, result in ipairs(model:predict(texts)) do
  print(("%s (%.0f%%): %s"):format(result.label, 100 * result.score, texts[i]))
end
