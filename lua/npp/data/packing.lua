-- Packing, as TRL's "bfd" does it: best fit decreasing, within each thousand rows.
local rows = require "npp.data.rows"

local WINDOW = 1000

---@param open { room: integer }[] by room, and then by how long they have had it
---@param room integer
---@return integer index of the first bin with at least that room
local function first_with(open, room)
  local low, high = 1, #open + 1
  while low < high do
    local middle = (low + high) // 2
    if open[middle].room < room then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

---@param store npp.Store
---@param first integer
---@param last integer
---@param size integer
---@return integer[][] bins of indices
local function fill_bins(store, first, last, size)
  local order, lengths = {}, {}
  for index = first, last do
    order[#order + 1], lengths[index] = index, store:describe(index)
  end
  table.sort(order, function(a, b)
    return lengths[a] > lengths[b] or lengths[a] == lengths[b] and a < b
  end)
  local bins, open = {}, {}
  for _, index in ipairs(order) do
    local bin = table.remove(open, first_with(open, lengths[index]))
    if not bin then
      bin = { room = size }
      bins[#bins + 1] = bin
    end
    bin[#bin + 1], bin.room = index, bin.room - lengths[index]
    table.insert(open, first_with(open, bin.room + 1), bin)
  end
  return bins
end

---A row longer than `size` stays alone.
---@param store npp.Store
---@param size integer tokens
---@param packed npp.Store gets the result
return function(store, size, packed)
  for first = 1, store.count, WINDOW do
    local last = math.min(first + WINDOW - 1, store.count)
    for _, bin in ipairs(fill_bins(store, first, last, size)) do
      local members = {}
      for i, index in ipairs(bin) do
        members[i] = store:row(index)
      end
      packed:add(rows.join(members))
    end
  end
end
