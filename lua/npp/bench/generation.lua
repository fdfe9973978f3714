-- One measurement of generating a single row, beside the rate at which memory can be read at all.
local core = require "npp.core"
local npp = require "npp"

local PROMPT, NEW_TOKENS = { 4, 5, 6, 7, 8, 9, 10, 11 }, 128

---Every token reads the weights of all linear layers and of the head, once.
---@param model npp.Model
---@return integer
local function bytes_for_each_token(model)
  local bytes = 0
  for _, module in pairs(model.modules) do
    bytes = bytes + (module.kind == "linear" and module.weight.tensor:size() or 0)
  end
  return bytes
end

---@param job npp.Job
---@return table figures
return function(job)
  local model <close> = npp.load(job.model, { quantize = job.base, dtype = job.dtype })
  local first, last
  model:generate(PROMPT, {
    eos_token_id = {},
    max_new_tokens = NEW_TOKENS,
    do_sample = false,
    on_token = function()
      last = core.clock()
      first = first or last
    end,
  })
  local tokens_per_s = (NEW_TOKENS - 1) / (last - first)
  return {
    tokens_per_s = tokens_per_s,
    rate = tokens_per_s * bytes_for_each_token(model) / 1e9,
    limit = core.memory_rate(1) / 1e9,
  }
end
