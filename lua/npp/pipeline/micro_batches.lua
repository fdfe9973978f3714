-- Cuts a batch into micro-batches. Where a row lands changes nothing but rounding.
local core = require "npp.core"
local errors = require "npp.errors"
local random = require "npp.random"
local rows = require "npp.data.rows"

local micro_batches = {}

---@class npp.Part
---@field batch_row? integer which of the batch's rows it is, or is a piece of

---Checks a batch's rows, and finds their targets.
---@param batch any
---@param model npp.Model
---@param key integer what the step's dropout masks are drawn from
---@return npp.Part[] parts one for each row that has tokens, and for each piece of a packed one
function micro_batches.parts(batch, model, key)
  if type(batch) ~= "table" or #batch == 0 or getmetatable(batch) then
    errors.raise "a batch is a list of rows, as data:batches gives it"
  end
  local parts, count = {}, 0
  for i, given in ipairs(batch) do
    local label = ("row %d of the batch"):format(i)
    rows.check(given, nil, label)
    for _, row in ipairs(rows.pieces(rows.plain(given, label))) do
      rows.check(row, model, label)
      count = count + 1
      local part = { row = row, first = 1, last = #row.input_ids, key = random.mix(key, count) }
      part.targets, part.batch_row = rows.targets(row), i
      parts[#parts + 1] = part.last > 0 and part or nil
    end
  end
  errors.check(#parts > 0, "the batch has no tokens")
  return parts
end

---@param count integer
---@return npp.MicroBatch[]
local function empty(count)
  local list = {}
  for i = 1, count do
    list[i] = { tokens = 0, rows = 0, targets = 0, parts = {} }
  end
  return list
end

---@param micro_batch npp.MicroBatch
---@param part npp.Part
local function add(micro_batch, part)
  micro_batch.rows = micro_batch.rows + 1
  micro_batch.parts[micro_batch.rows] = part
  micro_batch.tokens = micro_batch.tokens + part.last
  micro_batch.targets = micro_batch.targets + #part.targets
end

---@param parts npp.Part[]
---@param size integer
---@return npp.MicroBatch[] micro_batches of `size` neighbouring rows each; a packed row is one
function micro_batches.by_rows(parts, size)
  local list, count, previous = {}, 0, nil
  for _, part in ipairs(parts) do
    count = count + (part.batch_row and part.batch_row == previous and 0 or 1)
    local index = (count - 1) // size + 1
    list[index], previous = list[index] or empty(1)[1], part.batch_row
    add(list[index], part)
  end
  return list
end

---Restores a binary heap of indices into `list`, lightest first, after the one at `at` has changed.
---@param heap integer[]
---@param at integer
---@param list npp.MicroBatch[]
local function settle(heap, at, list)
  local function is_lighter(a, b)
    local difference = heap[a] and heap[b] and list[heap[a]].tokens - list[heap[b]].tokens
    return difference and (difference < 0 or difference == 0 and heap[a] < heap[b])
  end
  while true do
    local child = is_lighter(2 * at + 1, 2 * at) and 2 * at + 1 or 2 * at
    local other = is_lighter(at, at // 2) and at // 2 or is_lighter(child, at) and child
    if not other then
      return
    end
    heap[at], heap[other], at = heap[other], heap[at], other
  end
end

---Spreads the rows evenly, longest first, over at least `count` micro-batches. None exceeds `limit`
---tokens, unless one row alone does.
---@param parts npp.Part[]
---@param count integer
---@param limit integer
---@return npp.MicroBatch[]
function micro_batches.by_tokens(parts, count, limit)
  local order, total = {}, 0
  for i, part in ipairs(parts) do
    order[i], total = i, total + math.min(part.last, limit)
  end
  table.sort(order, function(a, b)
    return parts[a].last > parts[b].last or parts[a].last == parts[b].last and a < b
  end)
  local list = empty(math.min(#parts, math.max(count, (total - 1) // limit + 1)))
  local heap = {}
  for i = 1, #list do
    heap[i] = i
  end
  for _, index in ipairs(order) do
    core.check_interrupt()
    local at, lightest = 1, list[heap[1]]
    if lightest.tokens > 0 and lightest.tokens + parts[index].last > limit then
      at = #list + 1
      list[at], heap[at] = empty(1)[1], at
    end
    add(list[heap[at]], parts[index])
    settle(heap, at, list)
  end
  return list
end

return micro_batches
