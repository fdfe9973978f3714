-- The main job, for a program that has been installed: train.lua MODEL OUTPUT_DIR
local npp = require "npp"

local model, tokenizer = npp.load(arg[1], { quantize = "nf4", devices = { "cpu:0", "cpu:1" } })
model:add_lora { r = 4, target_modules = "all-linear" }
local data = npp.data.load(arg[1] .. "/text.txt", { tokenizer = tokenizer })
local before = npp.evaluate({ model = model, data = data }).loss
npp.train {
  model = model,
  data = data,
  output_dir = arg[2],
  max_steps = 10,
  learning_rate = 0.01,
  disable_tqdm = true,
}
assert(npp.evaluate({ model = model, data = data }).loss < before)
assert(io.open(arg[2] .. "/adapter_model.safetensors")):close()
assert(#model:generate("Line", { max_new_tokens = 3 }) >= #"Line")
print "trained"
