-- Each token predicts the next one.
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"

---@type npp.Task
return {
  name = "causal_lm",
  peft_type = "CAUSAL_LM",
  generates = true,
  perplexity = true,
  data = "npp.data.preparer",
  parts = function(given, model, label)
    local parts = {}
    rows.check(given, nil, label)
    for i, row in ipairs(rows.pieces(rows.plain(given, label))) do
      rows.check(row, model, label)
      parts[i] = { row = row, first = 1, last = #row.input_ids, targets = rows.targets(row) }
    end
    return parts
  end,
  unlabelled = inputs.every_token,
  sample = function(_, length)
    return { input_ids = rows.filled(length, 0) }
  end,
  loss = inputs.cross_entropy,
}
