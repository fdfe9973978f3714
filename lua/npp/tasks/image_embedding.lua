-- A picture becomes a vector. The loss is the user's.
local inputs = require "npp.tasks.inputs"
local towers = require "npp.tasks.towers"
local whole_inputs = require "npp.tasks.whole_inputs"

---@param given npp.Row
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function parts(given, model, label)
  local part = whole_inputs.part(given, model, label)
  part.targets[1], part.labels[1] = 1, 0
  return { part }
end

---@type npp.Task
return {
  name = "image_embedding",
  data = "npp.data.heads.images_alone",
  takes_floats = true,
  embeds = true,
  parts = parts,
  unlabelled = parts,
  sample = whole_inputs.sample,
  loss = towers.no_loss,
  predicted = inputs.logits,
}
