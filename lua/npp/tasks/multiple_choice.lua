-- A row has a list of ids for each choice. Each runs by itself and gets one logit, and the softmax
-- over them makes them a group, which stays in one micro-batch.
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"
local tables = require "npp.tables"

---@class npp.Part
---@field right? integer in a row's first part, which choice is right, from 0

local USUAL_CHOICES = 4

---@param given any
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function unlabelled(given, model, label)
  label = type(given) == "table" and given.place or label
  local choices = type(given) == "table" and given.input_ids
  if type(choices) == "table" and math.type(choices[1]) and given.labels == nil then
    local row = inputs.read(given, model, label) -- one choice alone
    return { inputs.part(model, row, { model.net.pooled_token(row) }) }
  elseif type(choices) ~= "table" or type(choices[1]) ~= "table" then
    errors.raise("%s must have 'input_ids' with a list of ids for each choice", label)
  end
  local parts = {}
  for choice = 1, #choices do
    local row = tables.merge(given)
    for _, name in ipairs { "input_ids", "attention_mask", table.unpack(rows.PER_TOKEN) } do
      if given[name] ~= nil and (type(given[name]) ~= "table" or #given[name] ~= #choices) then
        errors.raise("%s: '%s' must have a list for each choice", label, name)
      end
      row[name] = given[name] and given[name][choice]
    end
    row.place, row.choice_number = ("%s, choice %d"):format(label, choice), choice
    local skipped
    row, skipped = inputs.read(row, model, label)
    if given.mc_token_ids then
      local token = type(given.mc_token_ids) == "table" and given.mc_token_ids[choice]
      token = math.type(token) and token - skipped or token
      row.pooled_token = inputs.check_id(token, #row.input_ids, row.place, "'mc_token_ids'") + 1
    end
    parts[choice] = inputs.part(model, row, { model.net.pooled_token(row) })
  end
  parts[1].group = parts
  for choice = 2, #parts do
    parts[choice].follows = true
  end
  return parts
end

---Each choice sees all those of its group.
---@param micro_batch npp.MicroBatch
---@return integer[]
local function group_spans(micro_batch)
  local list, taken = {}, 0
  for _, part in ipairs(micro_batch.parts) do
    local count = part.group and #part.group or 0
    table.move({ taken, count, taken, count }, 1, 4, #list + 1, list)
    taken = taken + count
  end
  return list
end

---@type npp.Task
return {
  name = "multiple_choice",
  outputs = 1,
  has_choices = true,
  data = "npp.data.heads.choices",
  predict = "choices",
  scorer = "choices",
  parts = function(given, model, label)
    local parts = unlabelled(given, model, label)
    label = given.place or label
    errors.check(parts[1].group, label .. " must have a list of ids for each choice")
    local right = given.mc_labels or given.labels or given.label
    errors.check(right, label .. " has no 'labels'")
    if given.mc_labels and given.labels then
      errors.raise("%s: only 'mc_labels' are learnt; take the LM's 'labels' out", label)
    end
    parts[1].right = inputs.check_id(right, #parts, label, "'labels'")
    for choice, part in ipairs(parts) do
      part.labels[1] = choice - 1 == parts[1].right and 1 or 0
    end
    return parts
  end,
  unlabelled = unlabelled,
  sample = function(_, length, _, count)
    local choices = {}
    for choice = 1, count or USUAL_CHOICES do
      choices[choice] = rows.filled(length, 0)
    end
    return { input_ids = choices, labels = 0, is_sample = true }
  end,
  loss = function(output)
    local logits = output:logits()
    local is_right = inputs.matrix(output, "right choices", function(part)
      return part.labels[1]
    end)
    local spans = output.pass.graph:input("groups", "i32", { "rows", 4 }, group_spans)
    return ((inputs.log_sum_exp(logits, "targets", spans) - logits) * is_right):sum(),
      is_right:sum()
  end,
  predicted = inputs.logits,
  predictions = function(parts, values)
    local predictions, labels = {}, {}
    for i, part in ipairs(parts) do
      if not part.follows then
        predictions[#predictions + 1], labels[#predictions + 1] = {}, part.right
      end
      table.insert(predictions[#predictions], values[i][1])
    end
    return predictions, labels
  end,
}
