-- A schedule of one's own: 1F1B in which every stage but the last starts more micro-batches before
-- its first backward part. That costs memory, and gives a device work while its neighbour is late,
-- as with rows of unequal length. A schedule changes the time and the memory, and never the result.
--
--   npplua scripts/schedule.lua [MODEL [DEVICE...]]
local npp = require "npp"

local SPARE = 1

---@param shape npp.StepShape
---@return table<string, npp.Action[]> actions of each device, in order
local function eager(shape)
  local lists, count, stages = {}, shape.micro_batches, #shape.devices
  for stage, device in ipairs(shape.devices) do
    assert(not lists[device], "this schedule is for one stage on each device")
    local ahead, actions = (stages - stage) * (1 + SPARE), {}
    for turn = 1, count + ahead do
      actions[#actions + 1] = turn <= count and { "forward", stage, turn } or nil
      actions[#actions + 1] = turn > ahead and { "backward", stage, turn - ahead } or nil
    end
    lists[device] = actions
  end
  return lists
end

local devices = arg[2] and { table.unpack(arg, 2) } or { "cpu:0", "cpu:1" }
local model = npp.load(arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct", {
  quantize = "nf4",
  devices = devices,
  device_map = "balanced",
})
model:add_lora { r = 16 }

local batch = {}
for row = 1, 8 do
  batch[row] = { input_ids = {} }
  for token = 1, row % 2 == 0 and 48 or 12 do
    batch[row].input_ids[token] = (row * 31 + token * token) % model.config.vocab_size
  end
end

for _, schedule in ipairs { "1f1b", eager } do
  local pipeline <close> = npp.pipeline(model, { schedule = schedule, micro_batch_size = 1 })
  local peak = pipeline:plan(batch).devices[1].peak_bytes
  local loss = pipeline:step(batch)
  print(("%s\nloss %.6f, %d KiB on %s\n"):format(pipeline, loss, peak // 1024, devices[1]))
end
