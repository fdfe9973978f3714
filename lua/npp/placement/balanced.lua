-- The "balanced" policy: about as many bytes of weights on each device.
local packing = require "npp.placement.packing"

---@type npp.Policy
return function(_, _, costs)
  return packing.map(costs, (packing.level(costs)))
end
