-- Masked tokens are predicted from all the others. A row without labels is masked afresh each step.
local core = require "npp.core"
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local masking = require "npp.data.masking"
local random = require "npp.random"

---@type npp.Task
return {
  name = "masked_lm",
  perplexity = true,
  draws_targets = true,
  data = "npp.data.heads.masked_text",
  predict = "masks",
  parts = function(given, model, label, key)
    local row = inputs.read(given, model, label, true)
    if not row.labels then
      local recipe = row.masking
        or model.tokenizer and masking.recipe(model.tokenizer, {})
        or errors.raise("%s has no 'labels', and there is no tokenizer to mask it with", row.place)
      if recipe.tokens > model.net:vocabulary() then
        local text = "%s: the tokenizer has %d tokens, and the model %d; added tokens need %s"
        errors.raise(
          text,
          row.place,
          recipe.tokens,
          model.net:vocabulary(),
          "model:resize_token_embeddings"
        )
      end
      local _, hash = core.survey_ids(row.input_ids, math.maxinteger, false)
      row.input_ids, row.labels = masking.apply(row, recipe, random.mix(key or 0, hash))
    end
    return { inputs.labelled_tokens(model, row, model.net:vocabulary()) }
  end,
  unlabelled = inputs.every_token,
  sample = inputs.labelled_sample,
  loss = inputs.cross_entropy,
}
