-- Fine-tunes OPT-350m, in 8 bits and over whatever devices there are, on English quotations.
--
--   npplua scripts/quotes.lua [MODEL [DATA [OUTPUT_DIR]]]
local npp = require "npp"

local name, source = arg[1] or "facebook/opt-350m", arg[2] or "Abirate/english_quotes"

local model, tokenizer = npp.load(name, { quantize = "int8", device_map = "auto" })
model:add_lora {
  r = 16,
  lora_alpha = 32,
  lora_dropout = 0.05,
  target_modules = { "q_proj", "v_proj" },
}

local data = npp.data.load(source, { tokenizer = tokenizer, text = "quote", max_length = 256 })
npp.train {
  model = model,
  data = data,
  output_dir = arg[3] or "outputs",
  batch_size = 4,
  gradient_accumulation_steps = 4,
  warmup_steps = 2,
  max_steps = 3,
  learning_rate = 2e-4,
}
print(model.device_map)
print(model:generate("Two things are infinite", { max_new_tokens = 30 }))
