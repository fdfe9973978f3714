-- Each token has a class, or -100 for none.
local inputs = require "npp.tasks.inputs"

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
  sample = inputs.labelled_sample,
  loss = inputs.cross_entropy,
}
