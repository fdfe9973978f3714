-- Each token predicts the next one.
local rows = require "npp.data.rows"

---@type npp.Task
return {
  name = "causal_lm",
  parts = function(given, model, label)
    local parts = {}
    rows.check(given, nil, label)
    for i, row in ipairs(rows.pieces(rows.plain(given, label))) do
      rows.check(row, model, label)
      parts[i] = { row = row, first = 1, last = #row.input_ids, targets = rows.targets(row) }
    end
    return parts
  end,
  sample = function(_, length)
    return { input_ids = rows.filled(length, 0) }
  end,
  loss = function(output)
    return -output:token_logprobs():sum(), "targets"
  end,
}
