-- What the tasks of CLIP and its kin share.
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"

local towers = {}

---A row's one part, with one target.
---@param given npp.Row
---@param model npp.Model
---@param label string
---@return npp.Part[]
function towers.parts(given, model, label)
  return { inputs.part(model, (inputs.read(given, model, label)), { 1 }, { 0 }) }
end

---Gives a part a target for each patch of its picture.
---@param part npp.Part
---@param net npp.Net
---@return npp.Part[]
function towers.by_patch(part, net)
  local down, across = assert(net.patches).grid.size(part)
  part.targets, part.labels = inputs.every(down * across), rows.filled(down * across, 0)
  return { part }
end

---@param net npp.Net
---@param length integer
---@return npp.Row
function towers.sample(net, length)
  local row = net:sample_floats()
  row.input_ids = rows.filled(length, 0)
  return row
end

---Stands in where transformers computes no loss. It can be planned, but not run.
---@type npp.Loss
function towers.no_loss(output)
  local text = "the task %s has no loss of its own; give a function as the option 'loss'"
  output.pass:each("no loss", "rows", function()
    return errors.raise(text, output.net.task.name)
  end)
  return output:logits():sum(), "targets"
end

return towers
