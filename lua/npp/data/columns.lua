-- The names of a record's columns, which match whatever their letter case and spacing.
local errors = require "npp.errors"

local columns = {}

local MOST_REMEMBERED = 10000
local folded, remembered = {}, 0

---@param name any
---@return any key the same for "input_ids" and "Input IDs"
function columns.fold(name)
  if type(name) == "string" and not folded[name] then
    remembered = (remembered + 1) % MOST_REMEMBERED
    folded = remembered > 0 and folded or {}
    folded[name] = name:lower():gsub("[%s_-]+", "")
  end
  return folded[name] or name
end

---@param record table
---@param name string
---@return string? key the record's own spelling of the name
---@return string? rival another that fits as well
function columns.find(record, name)
  if rawget(record, name) ~= nil then
    return name
  end
  local wanted, found = columns.fold(name), nil
  for key in next, record do
    if columns.fold(key) == wanted then
      if found then
        return found, key
      end
      found = key
    end
  end
  return found
end

---@param record table
---@return string names for a message
function columns.list(record)
  local names = errors.names(record)
  for i, name in ipairs(names) do
    names[i] = tostring(name)
  end
  local shown = table.concat(names, ", ", 1, math.min(#names, 30))
  return #names == 0 and "nothing" or #names > 30 and shown .. ", ..." or shown
end

---@param record table
---@return table copy in which the cells of a spreadsheet that are numerals are numbers
function columns.plain(record)
  local copy, is_cells = {}, getmetatable(record) == columns.CELLS
  for name, value in pairs(record) do
    local number = is_cells and type(value) == "string" and value:find "^ *[-+.%d][-+.%deE]* *$"
    copy[name] = number and tonumber(value) or value
  end
  return copy
end

---The metatable of a record from a spreadsheet: its values are all text, "" is its null, and a
---user's function may spell its columns in any way.
columns.CELLS = {
  __index = function(record, name)
    return rawget(record, columns.find(record, name) or name)
  end,
}

return columns
