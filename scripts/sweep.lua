-- Tries six ranks and rates on one 4-bit base, drops the worse ones early, and generates with the
-- best. Run again, it goes on where it was stopped.
--
--   npplua scripts/sweep.lua DATA [MODEL [OUTPUT_DIR]]
--
-- DATA is a file of rows with a "text".
local npp = require "npp"

local path = assert(arg[1], "usage: npplua scripts/sweep.lua DATA [MODEL [OUTPUT_DIR]]")
local name, output_dir = arg[2] or "HuggingFaceTB/SmolLM2-135M-Instruct", arg[3] or "sweep_output"

local model, tokenizer = npp.load(name, { quantize = "nf4" })
local rows = npp.data.load(path, { tokenizer = tokenizer, text = "text", max_length = 256 })
local data, held_out = rows:split(math.min(#rows // 10 + 1, 200))
local batch_size = 4

local results = npp.sweep {
  model = model,
  data = data,
  eval_data = held_out,
  output_dir = output_dir,
  resume = true,
  lora = { lora_alpha = 32, lora_dropout = 0.05 },
  grid = { learning_rate = { 1e-4, 3e-4, 1e-3 }, r = { 4, 16 } },
  halving = { min_steps = #data // batch_size // 4 + 1, factor = 2 },
  batch_size = batch_size,
  num_train_epochs = 1,
  save_steps = 50,
  save_total_limit = 1,
}

local best = assert(results.best, "no trial has a score")
local closing = "trial %d is the best, with r = %d and a rate of %g: held-out loss %.4f"
print(closing:format(best.number, best.options.r, best.options.learning_rate, best.score))
model:load_adapter(best.output_dir)
print(model:generate("The", { max_new_tokens = 30 }))
