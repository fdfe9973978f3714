-- A training loop written by hand, on the calls that npp.train is made of. It has a loss and a
-- schedule of its own, saves on Ctrl-C or SIGTERM, and goes on where it stopped if it is run again.
--
--   npplua scripts/loop.lua DATA [MODEL [OUTPUT_DIR [EPOCHS]]]
local npp = require "npp"

if not arg[1] then
  io.stderr:write "usage: npplua scripts/loop.lua DATA [MODEL [OUTPUT_DIR [EPOCHS]]]\n"
  os.exit(2)
end
local source, name = arg[1], arg[2] or "HuggingFaceTB/SmolLM2-135M-Instruct"
local output_dir, epochs = arg[3] or "outputs-loop", tonumber(arg[4] or "2")
assert(math.type(epochs) == "integer", "EPOCHS must be a whole number")
local BATCH_SIZE, PEAK_RATE, WARMUP, SAVE_STEPS = 8, 5e-4, 10, 100

local model, tokenizer = npp.load(name, { quantize = "int8" })
model:add_lora { r = 8, lora_alpha = 16, lora_dropout = 0.05 }
local data = npp.data.load(source, { tokenizer = tokenizer, max_length = 256 })
local pipeline = npp.pipeline(model, { schedule = "1f1b" })
local optimizer = npp.optim.adamw(model:trainable(), { max_grad_norm = 1 })

---Focal loss: a token that the model already expects counts for less. It gives a sum and its count.
local function focal_loss(output)
  local logprobs = output:token_logprobs()
  local surprise = 1 - logprobs:exp()
  return -(surprise * surprise * logprobs):sum(), "targets"
end

local parts = {
  model = model,
  optimizer = optimizer,
  pipeline = pipeline,
  fixed = { data = data:fingerprint(), batch_size = BATCH_SIZE },
}
local latest = npp.checkpoint.latest(output_dir)
local state = latest and npp.checkpoint.load(latest, parts) or { step = 0, epoch = 1, batches = 0 }
parts.state = state

local function save()
  npp.checkpoint.save(("%s/checkpoint-%d"):format(output_dir, state.step), parts)
end

local signals <close> = npp.hold_signals()
while state.epoch <= epochs do
  local order = { shuffle = true, seed = state.epoch, skip = state.batches }
  for batch in data:batches(BATCH_SIZE, order) do
    state.step, state.batches = state.step + 1, state.batches + 1
    optimizer.learning_rate = PEAK_RATE * math.min(state.step / WARMUP, (WARMUP / state.step) ^ 0.5)
    local loss = pipeline:step(batch, focal_loss)
    local grad_norm = optimizer:step()
    print(("step %d: loss %.4f, gradient norm %.4f"):format(state.step, loss, grad_norm))
    if state.step % SAVE_STEPS == 0 or signals:received() then
      save()
      signals:check()
    end
  end
  state.epoch, state.batches = state.epoch + 1, 0
  save()
end
model:save_adapter(output_dir)
