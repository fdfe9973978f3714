-- An image has one class, any number of classes, or values to regress on.
local sequences = require "npp.tasks.sequence_classification"
local tables = require "npp.tables"
local whole_inputs = require "npp.tasks.whole_inputs"

---@param given npp.Row
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function unlabelled(given, model, label)
  local part = whole_inputs.part(given, model, label)
  part.targets[1], part.given_labels = 1, given.labels or given.label
  return { part }
end

---@type npp.Task
local task = tables.merge(sequences, {
  name = "image_classification",
  data = "npp.data.heads.images",
  takes_floats = true,
  unlabelled = unlabelled,
  parts = sequences.labelling(unlabelled),
  sample = whole_inputs.sample,
})
task.peft_type = nil

return task
