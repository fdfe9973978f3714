-- Each patch gives a box and a logit for each of the row's queries, which are the model's labels
-- unless the row has its own. The loss is the user's, as in transformers.
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"
local towers = require "npp.tasks.towers"

---@class npp.Net
---@field query_count? integer while a prediction has other queries than the labels

---@param given npp.Row whose `input_ids` are a list for each query
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function parts(given, model, label)
  local row, count = rows.copy(given, label), model.net.query_count or model.config.num_labels
  local queries = row.is_sample and rows.filled(count, row.input_ids) or row.input_ids
  local masks = type(row.attention_mask) == "table" and row.attention_mask or {}
  row.input_ids = {}
  if type(queries) ~= "table" or type(queries[1]) ~= "table" or #queries ~= count then
    local text = "%s: 'input_ids' must have a list for each of %d queries; "
      .. "npp.load's 'id2label' or 'num_labels' says how many"
    errors.raise(text, row.place, count)
  end
  local part = { row = row, first = 1, texts = {} }
  for i, query in ipairs(queries) do
    local place = ("%s, query %d"):format(row.place, i)
    local ids =
      inputs.read({ input_ids = query, attention_mask = masks[i] }, model, place).input_ids
    errors.check(ids[1] > 0 or row.is_sample, place .. " is padding, as it begins with 0")
    table.move(ids, 1, #ids, #row.input_ids + 1, row.input_ids)
    part.texts[i], part.last = #ids, #row.input_ids
  end
  return towers.by_patch(part --[[@as npp.Part]], model.net)
end

---@type npp.Task
return {
  name = "object_detection",
  data = "npp.data.heads.queries",
  takes_floats = true,
  has_labels = true,
  predict = "boxes",
  parts = parts,
  unlabelled = parts,
  sample = towers.sample,
  loss = towers.no_loss,
  predicted = inputs.logits,
}
