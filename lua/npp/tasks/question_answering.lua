-- The answer is a run of the row's tokens: each has a logit for being its first, and its last.
-- The softmax is over the row alone. That of transformers takes in a batch's padding too.
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"

---@class npp.Part
---@field answer? integer[] its first and last token, from 0

local POSITIONS = { "start_positions", "end_positions" }

---@type npp.Task
return {
  name = "question_answering",
  peft_type = "QUESTION_ANS",
  outputs = 2,
  data = "npp.data.heads.questions",
  predict = "answers",
  scorer = "answers",
  parts = function(given, model, label)
    local row, skipped = inputs.read(given, model, label)
    local length = #row.input_ids
    local part = inputs.part(model, row, inputs.every(length))
    part.answer = {}
    for i, name in ipairs(POSITIONS) do
      local value = type(row[name]) == "table" and #row[name] == 1 and row[name][1] or row[name]
      errors.check(value, ("%s has no '%s'"):format(row.place, name))
      value = math.type(value) and value - skipped or value
      part.answer[i] = inputs.check_id(value, length, row.place, "'" .. name .. "'")
    end
    return { part }
  end,
  unlabelled = inputs.every_token,
  sample = function(_, length)
    local ids = rows.filled(length, 0)
    return { input_ids = ids, start_positions = 0, end_positions = 0, is_sample = true }
  end,
  loss = function(output)
    local logits = output:logits()
    local is_answer = inputs.matrix(output, "answers", function(part, token, column)
      return part.answer[column] == token - 1 and 1 or 0
    end)
    local totals = inputs.log_sum_exp(logits, "rows", output.pass:spans("rows", "targets"))
    return (totals:sum() - (logits * is_answer):sum()) / 2, "rows"
  end,
  predicted = inputs.logits,
  predictions = function(parts, values)
    local predictions, labels = {}, {}
    for i, part in ipairs(parts) do
      local starts, ends = {}, {}
      for token = 1, #part.targets do
        starts[token], ends[token] = values[i][2 * token - 1], values[i][2 * token]
      end
      predictions[i], labels[i] = { start_logits = starts, end_logits = ends }, part.answer
    end
    return predictions, labels
  end,
}
