-- The logits of one row, for any task.
local Tensor = require "npp.tensor"
local extents = require "npp.pipeline.extents"
local micro_batches = require "npp.pipeline.micro_batches"
local prompts = require "npp.generation.prompts"

local logits = {}

---@param model npp.Model
---@param row npp.Row which needs no labels
---@param label string
---@return npp.MicroBatch
---@return table<string, integer> extents to record it with
function logits.micro_batch(model, row, label)
  local parts = model.net.task.unlabelled(row, model, label)
  for _, part in ipairs(parts) do
    micro_batches.measure(part, model.net)
  end
  local micro_batch = micro_batches.of(parts)
  return micro_batch, (extents.needed(model.net, { micro_batch }, micro_batch.size))
end

---model:logits
---@param model npp.Model
---@param prompt string|table text, ids, messages, or a row
---@return npp.Tensor logits f32 [targets, the head's outputs], on the head's device
function logits.of(model, prompt)
  model:check_open()
  model:follow_map()
  local label, net = "model:logits: the prompt", model.net
  local row = type(prompt) == "table" and prompt.input_ids and prompt
    or { input_ids = prompts.encode(model, prompt, label, {}) }
  local micro_batch, sizes = logits.micro_batch(model, row --[[@as npp.Row]], label)
  local program <close> = model:record({ extents = sizes }, function(state, pass)
    return pass.graph:compile { net:logits(state, pass) }
  end)
  model:load_weights()
  local shape = { micro_batch.targets, net.head.out_features }
  return Tensor.from_bytes(program:run({ micro_batch })[1][1], net.head.unit.device, "f32", shape)
end

return logits
