-- As image_segmentation, but the prompt is a second picture: a row's `conditional_pixel_values`.
local segmentation = require "npp.tasks.image_segmentation"
local tables = require "npp.tables"

---The text tower's result is not read, so one token stands in for a text.
---@param given npp.Row
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function unlabelled(given, model, label)
  local row = type(given) == "table" and tables.merge(given, { input_ids = { 0 } }) or given
  return segmentation.unlabelled(row, model, label)
end

---@type npp.Task
return tables.merge(segmentation, {
  name = "one_shot_segmentation",
  data = "npp.data.heads.prompted_masks",
  unlabelled = unlabelled,
  parts = segmentation.labelling(unlabelled),
})
