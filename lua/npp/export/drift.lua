-- How far the logits of a written model are from those of the model that it was made from.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local dora = require "npp.lora.dora"
local errors = require "npp.errors"
local rows = require "npp.data.rows"
local scope = require "npp.scope"

local drift = {}

local TEXT = "The ferry left at 7:45, and by noon the coast was a thin line behind us. "
  .. '"How far is it now?" she asked. Nobody knew, so we counted the gulls: twelve, then five.'
local MOST_TOKENS = 32 -- of the default prompt

---@param model npp.Model
---@param caller string
---@param prompt? string|integer[]
---@return npp.Row row that both models are run on
function drift.row(model, caller, prompt)
  local ids, vocabulary = prompt, model.net.head.out_features
  if type(prompt) == "string" then
    ids = errors.check(model.tokenizer, caller .. ": with no tokenizer, give ids"):encode(prompt)
  elseif not prompt then
    local encoded = model.tokenizer and model.tokenizer:encode(TEXT) or {}
    ids = {}
    for i = 1, math.min(MOST_TOKENS, model.net.max_length or MOST_TOKENS) do
      ids[i] = (encoded[i] or 7919 * i * i) % vocabulary
    end
  end
  errors.check(#ids > 0, caller .. ": the prompt has no tokens; it is text, or a list of ids")
  local row = { input_ids = ids }
  rows.check(row, model, caller .. ": the prompt")
  return row
end

---Runs one unit, and frees the weights that had to be read for it.
---@param model npp.Model
---@param unit npp.Unit
---@param row npp.Row
---@param hidden npp.Tensor? what the unit before it gave
---@return npp.Tensor hidden from the head, the logits
local function run_unit(model, unit, row, hidden)
  local length = #row.input_ids
  local extents = { tokens = length, rows = 1, targets = 1 }
  -- The whole model is recorded for what else its state holds, such as the table of rotations.
  -- Compiling drops the rest.
  local program <close> = model:record({ extents = extents }, function(state, pass)
    pass.graph:use_device(unit.device)
    if hidden then
      state.hidden = pass.graph:input("hidden", "f32", { "tokens", hidden.shape[2] }, function()
        return hidden:tolist()
      end)
    end
    unit.forward(state, pass)
    local head = model.net.head
    local output = unit == head.unit and head(state.hidden, { dtype = "f32" })
      or state.hidden:cast "f32"
    return pass.graph:compile { output }
  end)
  local borrowed = {}
  local _ <close> = scope.on_exit(function()
    for _, parameter in ipairs(borrowed) do
      parameter:release()
    end
  end)
  for _, parameter in ipairs(unit.parameters) do
    parameter = parameter:is_shared() and parameter.tied or parameter
    if parameter:is_pending() then
      borrowed[#borrowed + 1] = parameter
    end
    if parameter:is_pending() or parameter:is_mirror() then
      parameter:load()
    end
  end
  dora.update_unit(model, unit)
  local part = { row = row, first = 1, last = length, targets = { length } }
  local bytes = program:run({ { tokens = length, rows = 1, targets = 1, parts = { part } } })[1][1]
  return Tensor.from_bytes(bytes, "cpu:0", "f32", { length, #bytes // (4 * length) })
end

---A row's logits, with no more than one unit's weights in memory beside those already there.
---@param model npp.Model
---@param row npp.Row
---@return npp.Tensor f32 [tokens, vocabulary], on the host
function drift.logits(model, row)
  local hidden
  for _, unit in ipairs(model.net.units) do
    local input <close> = hidden
    hidden = run_unit(model, unit, row, input)
  end
  return hidden
end

---@class npp.Drift
---@field tokens integer
---@field max number the largest difference in a logit; infinite if one is not a number
---@field relative number `max`, over the largest logit
---@field agreement number the share of tokens after which the likeliest one is the same

---@param before npp.Tensor
---@param after npp.Tensor
---@return npp.Drift
function drift.compare(before, after)
  local tokens, most, largest, agreed = before.shape[1], 0.0, 0.0, 0
  local width = before:size() // tokens
  for token = 0, tokens - 1 do
    core.check_interrupt()
    local old = core.unpack("f32", before:bytes(token * width, width))
    local new = core.unpack("f32", after:bytes(token * width, width))
    local old_best, new_best = 1, 1
    for i, logit in ipairs(old) do
      local difference = math.abs(logit - new[i])
      most = difference ~= difference and math.huge or math.max(most, difference)
      largest = math.max(largest, math.abs(logit))
      old_best = logit > old[old_best] and i or old_best
      new_best = new[i] > new[new_best] and i or new_best
    end
    agreed = agreed + (old_best == new_best and 1 or 0)
  end
  local relative = most > 0 and most / largest or 0
  return { tokens = tokens, max = most, relative = relative, agreement = agreed / tokens }
end

---@param measured npp.Drift
---@return string
function drift.describe(measured)
  local sizes = "logit drift over %d tokens: at most %.2g (%.2g of the largest logit)"
  return (sizes .. "; the same top token for %.0f%%"):format(
    measured.tokens,
    measured.max,
    measured.relative,
    100 * measured.agreement
  )
end

return drift
