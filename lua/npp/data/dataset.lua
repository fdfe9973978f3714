-- Rows that are ready to train on, in memory.
local check_row = require("npp.data.rows").check
local errors = require "npp.errors"
local methods = require "npp.methods"
local options = require "npp.options"
local random = require "npp.random"

---@class npp.Dataset
---@field name string
---@field rows npp.Row[]
---@field skipped integer rows that were left out because they have no target
local Dataset = { __name = "dataset" }
Dataset.__index = Dataset

---@param name string
---@param rows npp.Row[]
---@param skipped? integer
---@return npp.Dataset
function Dataset.new(name, rows, skipped)
  return setmetatable({ name = name, rows = rows, skipped = skipped or 0 }, Dataset)
end

---Checks an argument that must be a data set whose every row the model can take, so that a bad one
---cannot end a run halfway.
---@param value any
---@param label string
---@param model npp.Model
---@return npp.Dataset
function Dataset.check(value, label, model)
  if getmetatable(value) ~= Dataset then
    errors.raise("%s must come from npp.data.load or npp.data.from", label)
  end
  for i, row in ipairs(value.rows) do
    check_row(row, model, "row " .. i)
  end
  return value
end

local BATCHES = {
  shuffle = { "boolean", default = false },
  seed = { "integer", default = 42 },
  skip = { "integer", default = 0, min = 0 },
}

---@param index integer
---@return npp.Row
function Dataset:row(index)
  local range = { "integer", required = true, min = 1, max = #self }
  return self.rows[options.value("data:row: the index", index, range)]
end

---@param count integer
---@return npp.Row[] rows the longest, or all if there are fewer
function Dataset:longest(count)
  local rows = table.move(self.rows, 1, #self, 1, {})
  table.sort(rows, function(a, b)
    return #a.input_ids > #b.input_ids
  end)
  return table.move(rows, 1, math.min(#rows, count), 1, {})
end

---@return string hash of the rows' ids and labels, in their order
function Dataset:fingerprint()
  local hash = 0
  for _, row in ipairs(self.rows) do
    for i, id in ipairs(row.input_ids) do
      hash = random.mix(random.mix(hash, id), row.labels and row.labels[i] or id)
    end
    hash = random.mix(hash, -2)
  end
  return ("%016x"):format(hash)
end

---Goes through the rows once. A batch is a list of rows; the last may be short.
---@param size integer
---@param settings? { shuffle?: boolean, seed?: integer, skip?: integer }
---@return fun(): npp.Row[]?
function Dataset:batches(size, settings)
  size = options.value("data:batches: the size", size, { "integer", required = true, min = 1 })
  settings = options.check("data:batches", settings, BATCHES)
  local rows = settings.shuffle and random.shuffled(self.rows, settings.seed) or self.rows
  local taken = math.min(settings.skip * size, #rows)
  return function()
    local first = taken + 1
    taken = taken + math.min(size, #rows - taken)
    return first <= taken and table.move(rows, first, taken, 1, {}) or nil
  end
end

---Holds rows out at random.
---@param count integer how many
---@param seed? integer
---@return npp.Dataset rest
---@return npp.Dataset held_out
function Dataset:split(count, seed)
  local range = { "integer", required = true, min = 1, max = #self.rows - 1 }
  count = options.value("data:split: the count", count, range)
  seed = options.value("data:split: the seed", seed, BATCHES.seed)
  local rows = random.shuffled(self.rows, seed)
  return Dataset.new(self.name, table.move(rows, count + 1, #rows, 1, {})),
    Dataset.new(self.name, table.move(rows, 1, count, 1, {}))
end

---@return integer
function Dataset:__len()
  return #self.rows
end

---@return string
function Dataset:__tostring()
  local tokens = 0
  for _, row in ipairs(self.rows) do
    tokens = tokens + #row.input_ids
  end
  local note = self.skipped > 0 and (" (%d with no target left out)"):format(self.skipped) or ""
  return ("dataset %s: %d rows%s, %d tokens"):format(self.name, #self.rows, note, tokens)
end

methods.guard(Dataset, "data")

return Dataset
