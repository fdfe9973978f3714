-- Each token has a class, or -100 for none.
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"

---@type npp.Task
return {
  name = "token_classification",
  peft_type = "TOKEN_CLS",
  has_labels = true,
  data = "npp.data.heads.words",
  predict = "tags",
  scorer = "tags",
  parts = function(given, model, label)
    local row = inputs.read(given, model, label, true)
    return { inputs.labelled_tokens(model, row, model.config.num_labels) }
  end,
  unlabelled = inputs.every_token,
  sample = function(_, length)
    return { input_ids = rows.filled(length, 0), labels = rows.filled(length, 0) }
  end,
  loss = inputs.cross_entropy,
}
