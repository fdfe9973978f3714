-- The "auto" policy: the quickest step that fits. For each size of micro-batch it starts from cuts
-- that even out the devices' time, and moves units between stages for as long as that helps. The
-- cost model adds what recomputation each placement needs. Weights are offloaded only if nothing
-- fits without.

-- Simulated actions that one search may spend. Only a pipeline of dozens of stages gets that far.
local MOST_EFFORT = 1e6

---Stages whose times are as even as cuts between units allow. With several chunks, the devices take
---turns.
---@param costs npp.Costs
---@param devices npp.DeviceSummary[]
---@param batching npp.Batching
---@return npp.Stage[]
local function even_stages(costs, devices, batching)
  local units = costs:of_units(devices[1].device, batching)
  local count = math.min(#devices > 1 and #devices * costs.job.chunks or 1, #units)
  local stages, speeds, done = {}, 0, { [0] = 0 }
  for i, unit in ipairs(units) do
    done[i] = done[i - 1] + unit.forward + unit.backward
  end
  for s = 1, count do
    speeds = speeds + devices[(s - 1) % #devices + 1].speed
  end
  local goal, last = 0, 0
  for s = 1, count do
    local device, first = devices[(s - 1) % #devices + 1], last + 1
    goal, last = goal + done[#units] * device.speed / speeds, first
    while last < #units - (count - s) and (s == count or done[last] + done[last + 1] < 2 * goal) do
      last = last + 1
    end
    stages[s] = { device = device.device, first = first, last = last }
  end
  return stages
end

---Moves every cut from stage `a` to stage `b` by some units, so that one of the two takes them from
---the other.
---@param stages npp.Stage[]
---@param a integer
---@param b integer above `a`
---@param units integer
---@return npp.Stage[]? stages nil if one would be empty
local function shifted(stages, a, b, units)
  if stages[a].last + units < stages[a].first or stages[b].first + units > stages[b].last then
    return nil
  end
  local moved = table.move(stages, 1, #stages, 1, {})
  for s = a, b do
    local first, last = stages[s].first, stages[s].last
    first, last = s > a and first + units or first, s < b and last + units or last
    moved[s] = { device = stages[s].device, first = first, last = last }
  end
  return moved
end

---Where two devices are equally the slowest, relieving one gains no time yet. It still counts.
---@param estimate npp.Estimate
---@return number
local function score(estimate)
  local squares = 0
  for _, stage in ipairs(estimate.stages) do
    squares = squares + estimate.devices[stage.device].seconds ^ 2
  end
  return estimate.seconds + 0.01 * math.sqrt(squares)
end

---@param costs npp.Costs
---@param stages npp.Stage[]
---@param batching npp.Batching
---@param settings { offload: boolean, rough?: boolean }
---@return npp.Estimate
local function improve(costs, stages, batching, settings)
  local best, limit = costs:estimate(stages, batching, settings), costs.effort + MOST_EFFORT
  repeat
    local before = best
    for distance = 1, #stages - 1 do
      for a = 1, #stages - distance do
        for _, units in ipairs { 1, -1, 2, -2 } do -- two get past a unit that costs nothing
          local moved = costs.effort < limit and shifted(best.stages, a, a + distance, units)
          local next = moved and costs:estimate(moved, batching, settings)
          if next and next.excess <= best.excess then
            best = (next.excess < best.excess or score(next) < score(best) * 0.9999) and next
              or best
          end
        end
      end
    end
  until best == before
  return best
end

---@param costs npp.Costs
---@param devices npp.DeviceSummary[]
---@param offload boolean
---@return npp.Estimate
local function search(costs, devices, offload)
  local starts, best = {}, nil
  for i, batching in ipairs(costs.job.batchings) do
    local stages = even_stages(costs, devices, batching)
    stages = improve(costs, stages, batching, { offload = offload, rough = true }).stages
    starts[i] = costs:estimate(stages, batching, { offload = offload })
    best = costs.is_better(starts[i], best) and starts[i] or best
  end
  local bar = best
  for _, start in ipairs(starts) do -- the exact order of the schedule decides among the near ones
    if start == bar or start.excess == 0 and start.seconds < 1.15 * bar.seconds then
      local estimate = improve(costs, start.stages, start.batching, { offload = offload })
      best = costs.is_better(estimate, best) and estimate or best
    end
  end
  return best
end

---Leaves out the device that is slowest, or smallest, for as long as the rest do better without it.
---@param costs npp.Costs
---@param devices npp.DeviceSummary[]
---@param offload boolean
---@return npp.Estimate
local function search_subsets(costs, devices, offload)
  local best = search(costs, devices, offload)
  for _, field in ipairs { "speed", "budget" } do
    local rest = table.move(devices, 1, #devices, 1, {})
    while field == "speed" or best.excess > 0 do
      local least, most = 1, 1
      for i, device in ipairs(rest) do
        least = device[field] <= rest[least][field] and i or least
        most = device[field] > rest[most][field] and i or most
      end
      if rest[least][field] > 0.9 * rest[most][field] or #rest == 1 then
        break
      end
      table.remove(rest, least)
      local estimate = search(costs, rest, offload)
      best = costs.is_better(estimate, best, 0.01) and estimate or best
    end
  end
  return best
end

---@type npp.Policy
return function(_, devices, costs)
  local best = search_subsets(costs, devices, false)
  if best.excess > 0 and costs:may_offload() then
    local offloaded = search_subsets(costs, devices, true)
    best = offloaded.excess < best.excess / 2 and offloaded or best
  end
  return costs:map(best)
end
