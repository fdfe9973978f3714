-- The "balanced_low_0" policy: as "balanced" over all devices but the first, which takes only what
-- they have no room for.
local packing = require "npp.placement.packing"

---@type npp.Policy
return function(units, _, costs)
  local kept, stages, complete = 0, packing.level(costs, 0)
  for _, unit in ipairs(units) do
    if complete then
      break
    end
    kept = kept + unit.bytes
    stages, complete = packing.level(costs, kept)
  end
  return packing.map(costs, stages)
end
