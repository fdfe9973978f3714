-- Plain Lua values as bytes, for other ranks. Equal values give equal bytes, in every process.
local letters = {}

---@param a string|integer
---@param b string|integer
---@return boolean
local function before(a, b)
  if type(a) ~= type(b) then
    return type(a) == "number"
  end
  return a < b
end

local FORMATS = { integer = "j", float = "n", string = "s" }

---@param value any
---@param pieces string[]
local function add(value, pieces)
  local format = FORMATS[math.type(value) or type(value)]
  if format then
    pieces[#pieces + 1] = string.pack("c1" .. format, format, value)
  elseif type(value) == "table" then
    local keys = {}
    for key in pairs(value) do
      keys[#keys + 1] = key
    end
    table.sort(keys, before)
    pieces[#pieces + 1] = string.pack("c1j", "{", #keys)
    for _, key in ipairs(keys) do
      add(key, pieces)
      add(value[key], pieces)
    end
  else
    pieces[#pieces + 1] = value == false and "-" or value == nil and " " or "+"
  end
end

---@param value any numbers, strings, booleans, and tables of them; anything else becomes true
---@return string
function letters.write(value)
  local pieces = {}
  add(value, pieces)
  return table.concat(pieces)
end

local CONSTANTS = { ["+"] = true, ["-"] = false }

---@param bytes string
---@param at? integer
---@return any value
---@return integer after
function letters.read(bytes, at)
  at = at or 1
  local mark = bytes:sub(at, at)
  if mark ~= "{" then
    if mark:find "%a" then
      return string.unpack(mark, bytes, at + 1)
    end
    return CONSTANTS[mark], at + 1
  end
  local value, count, after = {}, string.unpack("j", bytes, at + 1)
  for _ = 1, count do
    local key, rest = letters.read(bytes, after)
    value[key], after = letters.read(bytes, rest)
  end
  return value, after
end

return letters
