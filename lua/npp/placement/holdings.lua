-- One device's part in the cost model: what it holds and how long it works, given its stages; and
-- which of its layers it recomputes or offloads to stay within its budget.
local rates = require "npp.placement.rates"

---A unit on a given device, for micro-batches of a given size.
---@class npp.UnitCost
---@field forward number seconds
---@field backward number
---@field saved number bytes
---@field scratch number
---@field handed number

---@class npp.Holding
---@field bytes number at the peak
---@field arena number the part of a training step's that is not weights or optimizer state
---@field excess number bytes beyond the budget
---@field forward number[] seconds of each of its stages
---@field backward number[]
---@field seconds number of all those
---@field recomputed integer[] units
---@field offloaded integer[]

---@class npp.Tenancy what `holdings.fit` is asked
---@field units npp.UnitSummary[] of the whole model
---@field stages { first: integer, last: integer, in_flight: integer }[]
---@field costs fun(recomputed: boolean): npp.UnitCost[]
---@field budget number
---@field lesson npp.Lesson
---@field recompute? boolean nil: as needed
---@field stream? number seconds for an offloaded byte; nil forbids offloading more units
---@field fixed table<integer, number> the same, for units that are offloaded in any case

local holdings = {}

-- Slots that a cut takes on each side, for a micro-batch on its way forward or back.
local SLOTS_AT_A_CUT = 2

---@class npp.Economy
---@field tenancy npp.Tenancy
---@field members integer[] its units
---@field in_flight table<integer, integer>
---@field recomputed table<integer, boolean>
---@field offloaded table<integer, number> seconds for a byte

---@param state npp.Economy
---@return number bytes
---@return number arena
local function peak(state)
  local tenancy, offloaded = state.tenancy, state.offloaded
  local units, plain = tenancy.units, tenancy.costs(false)
  local again = next(state.recomputed) and tenancy.costs(true) or plain
  local resident, loading, saved, scratch, stream, blocks = 0, 0, 0, 0, 0, 0
  local members, recomputed, in_flight = state.members, state.recomputed, state.in_flight
  for n = 1, #members do -- a search spends most of its time here, so this calls nothing
    local i = members[n]
    local unit, cost = units[i], (recomputed[i] and again or plain)[i]
    local bytes, staging, running = unit.bytes, unit.staging_bytes, cost.scratch + cost.handed
    if offloaded[i] then
      bytes, staging = bytes - unit.offloadable_bytes, unit.offloaded_staging_bytes
      stream = unit.window_bytes > stream and unit.window_bytes or stream
    elseif in_flight[unit.twin] and not offloaded[unit.twin] then
      bytes, staging = bytes - unit.tied_bytes, 0
    end
    resident, saved = resident + bytes, saved + cost.saved * in_flight[i]
    loading = resident + staging > loading and resident + staging or loading
    scratch = running > scratch and running or scratch
    blocks = unit.is_block and blocks + 1 or blocks
  end
  for _, stage in ipairs(tenancy.stages) do
    local cuts = (stage.first > 1 and 1 or 0) + (stage.last < #units and 1 or 0)
    saved = saved + cuts * SLOTS_AT_A_CUT * plain[stage.first].handed
  end
  local lesson, arena = tenancy.lesson, saved + scratch + stream
  local transient = math.max(arena * lesson.arena_scale, lesson.other + blocks * lesson.cache)
  return math.max(resident + transient, loading) + lesson.slack, arena
end

---Sets the first few candidates in `set`: the fewest with which the device fits, or else all, if
---that helps.
---@param state npp.Economy
---@param set table<integer, any>
---@param candidates integer[]
---@param value any
local function give_way(state, set, candidates, value)
  local function bytes_with(count)
    for n = 1, #candidates do
      set[candidates[n]] = n <= count and value or nil
    end
    return (peak(state))
  end
  local budget, none = state.tenancy.budget, bytes_with(0)
  if none <= budget or #candidates == 0 then
    return
  end
  local low, high, all = 0, #candidates, bytes_with(#candidates)
  -- Layers are much alike, so the count is near the one that a straight line gives.
  local guess = all <= budget and math.ceil(high * (none - budget) / (none - all))
  while guess and high - low > 1 do
    guess = math.min(math.max(guess, low + 1), high - 1)
    if bytes_with(guess) <= budget then
      high, guess = guess, guess - 1
    else
      low, guess = guess, guess + 1
    end
  end
  bytes_with(all < none and high or 0)
end

---@param state npp.Economy
---@return npp.Holding
local function conclude(state)
  local tenancy = state.tenancy
  local bytes, arena = peak(state)
  local holding = { bytes = bytes, arena = arena, excess = math.max(bytes - tenancy.budget, 0) }
  holding.forward, holding.backward, holding.recomputed, holding.offloaded = {}, {}, {}, {}
  holding.seconds = 0
  for s, stage in ipairs(tenancy.stages) do
    local forward, backward, stream, stream_back = 0, 0, 0, 0
    for i = stage.first, stage.last do
      local cost, unit = tenancy.costs(state.recomputed[i] or false)[i], tenancy.units[i]
      forward, backward = forward + cost.forward, backward + cost.backward
      holding.recomputed[#holding.recomputed + 1] = state.recomputed[i] and i or nil
      if state.offloaded[i] then
        local seconds = state.offloaded[i] * unit.offloadable_bytes
        stream = stream + seconds
        stream_back = stream_back + (unit.is_block and cost.backward > 0 and seconds or 0)
        holding.offloaded[#holding.offloaded + 1] = i
      end
    end
    holding.forward[s] = rates.overlapped(forward, stream)
    holding.backward[s] = rates.overlapped(backward, stream_back)
    holding.seconds = holding.seconds + holding.forward[s] + holding.backward[s]
  end
  return holding
end

---@param tenancy npp.Tenancy
---@return npp.Holding
function holdings.fit(tenancy)
  local state = { tenancy = tenancy, members = {}, in_flight = {}, recomputed = {}, offloaded = {} }
  -- Early blocks have the most micro-batches in flight, so they are recomputed first. Late blocks
  -- are offloaded first, as in accelerate; a table of tokens gains little, as it is needed whole.
  local blocks, movable = {}, {}
  for _, stage in ipairs(tenancy.stages) do
    for i = stage.first, stage.last do
      local unit = tenancy.units[i]
      state.members[#state.members + 1], state.in_flight[i] = i, stage.in_flight
      state.recomputed[i], state.offloaded[i] =
        unit.is_block and tenancy.recompute or nil, tenancy.fixed[i]
      blocks[#blocks + 1] = unit.is_block and tenancy.recompute == nil and i or nil
      if unit.offloadable_bytes > 0 then
        table.insert(movable, unit.is_block and 1 or #movable + 1, i)
      end
    end
  end
  give_way(state, state.recomputed, blocks, true)
  if not tenancy.stream or peak(state) <= tenancy.budget then
    return conclude(state)
  end

  -- Once weights must stream anyway, streaming more of them may be quicker than recomputing.
  give_way(state, state.offloaded, movable, tenancy.stream)
  local best = conclude(state)
  for _, i in ipairs(blocks) do
    state.recomputed[i] = nil
  end
  give_way(state, state.offloaded, movable, tenancy.stream)
  give_way(state, state.recomputed, blocks, true)
  local other = conclude(state)
  local is_better = other.excess < best.excess
    or other.excess == best.excess and other.seconds < best.seconds
  return is_better and other or best
end

return holdings
