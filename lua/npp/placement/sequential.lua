-- The "sequential" policy: fills each device before it uses the next.
local packing = require "npp.placement.packing"

---@type npp.Policy
return function(_, _, costs)
  return packing.map(costs, (packing.fill(costs, math.huge)))
end
