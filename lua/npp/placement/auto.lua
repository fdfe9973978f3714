-- The "auto" policy: the quickest step that fits. It searches for the best cuts over all the
-- devices, and over fewer where that could be quicker. The cost model adds the recomputation that
-- each placement needs. Weights are offloaded only if nothing fits without.
local cuts = require "npp.placement.cuts"

---Of a few devices, every smaller set. Of more, those that are left as the slowest go one by one,
---and as the smallest do.
---@param devices npp.DeviceSummary[]
---@return npp.DeviceSummary[][]
local function subsets(devices)
  local sets = {}
  for members = #devices <= 4 and (1 << #devices) - 2 or 0, 1, -1 do
    local set = {}
    for i, device in ipairs(devices) do
      set[#set + 1] = members >> (i - 1) & 1 == 1 and device or nil
    end
    sets[#sets + 1] = set
  end
  for _, field in ipairs(#devices > 4 and { "speed", "budget" } or {}) do
    local rest = devices
    while #rest > 1 do
      local least, most = 1, 0
      for i, device in ipairs(rest) do
        least, most =
          device[field] <= rest[least][field] and i or least, math.max(most, device[field])
      end
      if rest[least][field] > 0.9 * most then
        break
      end
      rest = table.move(rest, 1, #rest, 1, {})
      table.remove(rest, least)
      sets[#sets + 1] = rest
    end
  end
  return sets
end

---@param costs npp.Costs
---@param devices npp.DeviceSummary[]
---@return boolean whether they have room for the weights, and so perhaps for the job
local function hold_weights(costs, devices)
  local room = 0
  for _, device in ipairs(devices) do
    room = room + device.budget
  end
  for _, unit in ipairs(costs.units) do
    room = room - (unit.bytes - unit.tied_bytes)
  end
  return room >= 0
end

---A device is left out only to fit, or for a gain that can be noticed.
---@param costs npp.Costs
---@param offload boolean
---@return npp.Estimate
local function search(costs, offload)
  local best = cuts.search(costs, costs.devices, offload)
  local margin = math.max(0.005, cuts.NEGLIGIBLE / best.seconds)
  for _, devices in ipairs(subsets(costs.devices)) do
    local least = cuts.least_seconds(costs, devices, costs.job.batchings[1])
    local may_win = best.excess > 0 or least < best.seconds * (1 - margin)
    if may_win and (offload or hold_weights(costs, devices)) then
      local estimate = cuts.search(costs, devices, offload)
      best = estimate.excess == 0 and costs.is_better(estimate, best, margin) and estimate or best
    end
  end
  return best
end

---@type npp.Policy
return function(_, _, costs)
  local must_offload = costs:may_offload() and not hold_weights(costs, costs.devices)
  local best = search(costs, must_offload)
  if best.excess > 0 and costs:may_offload() and not must_offload then
    local offloaded = search(costs, true)
    best = offloaded.excess < best.excess / 2 and offloaded or best
  end
  return costs:map(best)
end
