-- How many keys attention really sees. The engine counts its queries, which the rates take to see
-- half of a typical row each; windows, blocks and other streams make that more or fewer.
local batching = require "npp.pipeline.batching"
local micro_batches = require "npp.pipeline.micro_batches"

local sight = {}

---@param spans integer[] as the attention op takes them
---@param attrs table the op's
---@return number queries
---@return number pairs of a query and a key that it sees
local function count(spans, attrs)
  local all, seen = 0, 0
  for at = 1, #spans, 4 do
    local queries, keys = spans[at + 1], spans[at + 3]
    local beyond = attrs.window and math.max(keys - attrs.window, 0) ^ 2 or 0
    all = all + queries
    seen = seen + queries * keys - (attrs.causal and (queries ^ 2 + beyond) / 2 or beyond)
  end
  return all, seen
end

---@param pass npp.Pass that has been recorded
---@param parts npp.Part[]
---@return table<npp.Unit, number> factors by which each unit's attention costs more than that
function sight.factors(pass, parts)
  local micro_batch, half_row = micro_batches.of(parts), select(3, batching.measure(parts)) / 2
  local feeders, spans, assumed, factors = {}, {}, {}, {}
  for _, input in pairs(pass.graph.inputs) do
    feeders[input.value] = input.feeder
  end
  for _, call in ipairs(pass.attentions) do
    if feeders[call.spans] then
      spans[call.spans] = spans[call.spans] or feeders[call.spans](micro_batch)
      local queries, seen = count(spans[call.spans], call.attrs)
      assumed[call.unit] = (assumed[call.unit] or 0) + call.width * queries * half_row
      factors[call.unit] = (factors[call.unit] or 0) + call.width * seen
    end
  end
  for unit, seen in pairs(factors) do
    factors[unit] = assumed[unit] > 0 and seen / assumed[unit] or 1
  end
  return factors
end

return sight
