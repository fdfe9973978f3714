-- Generation for evaluation. A row's prompt is its ids before the first target, and its reference
-- is the run of targets that starts there: the completion, or the assistant's first turn.
local errors = require "npp.errors"
local micro_batches = require "npp.pipeline.micro_batches"

local answers = {}

---@param model npp.Model
---@param batch npp.Row[]
---@return integer[][] prompts
---@return integer[][] references
local function split(model, batch)
  local prompts, references = {}, {}
  for _, part in ipairs(micro_batches.parts(batch, model, 0)) do
    local first, length = part.targets[1], 0
    while first and part.targets[length + 1] == first + length do
      length = length + 1
    end
    if first then
      local ids, labels = part.row.input_ids, part.row.labels or part.row.input_ids
      prompts[#prompts + 1] = table.move(ids, part.first, first, 1, {})
      references[#references + 1] = table.move(labels, first + 1, first + length, 1, {})
    end
  end
  return prompts, references
end

---The options for model:generate. Unless `given` says otherwise, it is greedy, so that figures can
---be compared between evaluations, and has room for the longest reference.
---@param caller string
---@param model npp.Model
---@param data npp.Dataset
---@param given table?
---@return table
function answers.settings(caller, model, data, given)
  errors.check(model.tokenizer, caller .. ": metrics on generated text need a tokenizer")
  local settings = { do_sample = false }
  for name, value in pairs(given or {}) do
    settings[name] = value
  end
  if (settings.num_return_sequences or 1) ~= 1 then
    errors.raise("%s: option 'generation_config': 'num_return_sequences' must be 1", caller)
  end
  settings.return_full_text = false
  if not settings.max_new_tokens then
    settings.max_new_tokens = 1
    for batch in data:batches(256) do
      for _, reference in ipairs(select(2, split(model, batch))) do
        settings.max_new_tokens = math.max(settings.max_new_tokens, #reference)
      end
    end
  end
  return settings
end

---@param model npp.Model
---@param batch npp.Row[]
---@param settings table from `answers.settings`
---@return table<string, any[]> lists what compute_metrics is given
function answers.generate(model, batch, settings)
  local prompts, references = split(model, batch)
  local generated = {}
  for i, prompt in ipairs(prompts) do
    generated[i] = model:generate(prompt, settings)
  end
  local function decoded(lists)
    local texts = {}
    for i, ids in ipairs(lists) do
      texts[i] = model.tokenizer:decode(ids, { skip_special_tokens = true })
    end
    return texts
  end
  return {
    prompts = decoded(prompts),
    predictions = decoded(generated),
    references = decoded(references),
    prediction_ids = generated,
    label_ids = references,
  }
end

return answers
