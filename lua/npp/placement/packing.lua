-- What the policies that go by bytes share: filling the devices in order. Unlike accelerate's, they
-- leave each device room for its activations.
local schedules = require "npp.schedules"

local packing = {}

---Gives each device in turn the next units, for as long as they are within its limit and it fits
---with the smallest micro-batches. The last device takes the rest.
---@param costs npp.Costs
---@param limit number bytes of units on a device
---@param first_limit? number the same for the first device alone
---@return npp.Stage[]
---@return boolean complete whether the last device was within its limit too
function packing.fill(costs, limit, first_limit)
  local job, stages, first, complete = costs.job, {}, 1, false
  local batching = job.batchings[#job.batchings]
  for d, summary in ipairs(costs.devices) do
    local in_flight = job.schedule == schedules.gpipe and math.huge or #costs.devices + 1 - d
    in_flight = job.training and math.min(in_flight, batching.micro_batches) or 1
    local last, room = first - 1, d == 1 and first_limit or limit
    while last < #costs.units and costs.units[last + 1].bytes <= room do
      local stage = { first = first, last = last + 1, in_flight = in_flight }
      if costs:fit(summary.device, { stage }, batching).excess > 0 then
        break
      end
      last, room = last + 1, room - costs.units[last + 1].bytes
    end
    complete, last = last == #costs.units, d == #costs.devices and #costs.units or last
    if last >= first then
      stages[#stages + 1], first = { device = summary.device, first = first, last = last }, last + 1
    end
  end
  return stages, complete
end

---Fills the devices to the lowest limit that takes every unit.
---@param costs npp.Costs
---@param first_limit? number
---@return npp.Stage[]
---@return boolean complete
function packing.level(costs, first_limit)
  local low, high = 0, 0
  for _, unit in ipairs(costs.units) do
    high = high + unit.bytes
  end
  local is_possible = select(2, packing.fill(costs, high, first_limit))
  while is_possible and high - low > high // 1000 + 1 do
    local middle = (low + high) // 2
    if select(2, packing.fill(costs, middle, first_limit)) then
      high = middle
    else
      low = middle
    end
  end
  return packing.fill(costs, high, first_limit)
end

---The map of these stages, with weights offloaded if they do not fit otherwise.
---@param costs npp.Costs
---@param stages npp.Stage[]
---@return table<string, string>
function packing.map(costs, stages)
  local estimate = costs:best(stages)
  if estimate.excess > 0 and costs:may_offload() then
    local offloaded = costs:best(stages, { offload = true })
    estimate = offloaded.excess < estimate.excess / 2 and offloaded or estimate
  end
  return costs:map(estimate)
end

return packing
