-- The values that a template computes with, which behave as Python's. Strings, numbers, booleans
-- and functions are Lua's own; everything else is a table whose metatable names its kind.
local errors = require "npp.errors"
local json = require "npp.json"
local limits = require "npp.jinja.limits"
local text = require "npp.jinja.text"

local values = {}

-- These hold their items as a Lua list. A view is what `items()` and the like give, and a generator
-- what `map` and `select` give: it is always true, has no length, and can be read once.
local SEQUENCES = { list = true, tuple = true, range = true, view = true, generator = true }
values.SEQUENCES = SEQUENCES

local KINDS = {}
for _, kind in ipairs { "undefined", "none", "dict", "namespace", "loop", "markup" } do
  KINDS[kind] = { kind = kind }
end
for kind in pairs(SEQUENCES) do
  KINDS[kind] = { kind = kind }
end

---@param kind string
---@param fields table
---@return table
local function new(kind, fields)
  limits.spend(kind == "dict" and 3 or 1)
  return setmetatable(fields, KINDS[kind])
end
values.new = new

local UNDEFINED, NONE = new("undefined", {}), new("none", {})
values.UNDEFINED, values.NONE = UNDEFINED, NONE

---@param value any
---@return string
local function kind_of(value)
  local lua_type = type(value)
  return lua_type == "table" and getmetatable(value).kind or lua_type
end
values.kind = kind_of

---@param value any
---@return string as a message names it
function values.describe(value)
  local kind = kind_of(value)
  return kind == "none" and kind or kind == "undefined" and "an undefined value" or "a " .. kind
end

---Markup is the text that `safe` gives. Unlike a string, it makes `+` escape the other side.
---@param value any
---@return any
local function unmarked(value)
  return getmetatable(value) == KINDS.markup and value.text or value
end
values.unmarked = unmarked

---Pays for looking it up, which compares a long string byte by byte.
---@param value any
---@return any key
function values.key(value)
  value = unmarked(value)
  if type(value) == "string" and #value > 256 then
    limits.text(#value // 8)
  end
  return value
end

---@class npp.jinja.Dict
---@field keys any[] in the order of insertion
---@field map table

---@return npp.jinja.Dict
function values.dict()
  return new("dict", { keys = {}, map = {} })
end

---@param dict npp.jinja.Dict
---@param key any
---@param value any
function values.put(dict, key, value)
  key = values.key(key)
  if type(key) == "table" and key ~= NONE or key ~= key then
    limits.fail("%s cannot be a key", values.describe(key))
  elseif dict.map[key] == nil then
    dict.keys[#dict.keys + 1] = key
  end
  dict.map[key] = value
end

---@param value any
---@return boolean
function values.is_true(value)
  if type(value) ~= "table" then
    return value ~= false and value ~= "" and value ~= 0
  end
  local kind = getmetatable(value).kind
  if kind == "dict" then
    return value.keys[1] ~= nil
  elseif SEQUENCES[kind] then
    return value[1] ~= nil or kind == "generator"
  end
  return value ~= UNDEFINED and value ~= NONE and value.text ~= ""
end

---@param value any
---@return number? number nil unless it is one, as a boolean is
function values.number(value)
  return type(value) == "number" and value or value == true and 1 or value == false and 0 or nil
end

---@param value any nil and none pass as nil
---@param wanted "string"|"integer"
---@return any
function values.optional(value, wanted)
  return value ~= nil and value ~= NONE and values.expect(value, wanted) or nil
end

---@param value any
---@param wanted "string"|"integer"|"dict"
---@return any value
function values.expect(value, wanted)
  local plain = wanted == "integer" and values.number(value) or unmarked(value)
  if (math.type(plain) or kind_of(plain)) ~= wanted then
    local found = value == nil and "nothing" or values.describe(value)
    limits.fail("expected %s %s, not %s", wanted == "integer" and "an" or "a", wanted, found)
  end
  return plain
end

---What a loop over it gives.
---@param value any
---@return any[] items not to be changed
function values.items(value)
  value = unmarked(value)
  local kind = kind_of(value)
  local items = SEQUENCES[kind] and value
    or kind == "dict" and value.keys
    or kind == "string" and text.characters(value)
    or kind == "undefined" and {}
    or limits.fail("cannot loop over %s", values.describe(value))
  limits.spend(#items)
  if kind == "generator" then
    items = table.move(value, 1, #value, 1, {})
    table.move({}, 1, #items, 1, value)
  end
  return items
end

---@param dict npp.jinja.Dict
---@return table[] tuples of key and value
function values.pairs(dict)
  local list = {}
  for i, key in ipairs(values.items(dict)) do
    list[i] = new("tuple", { key, dict.map[key] })
  end
  return list
end

-- A Lua table's keys have no order. These come first, as in the tools and calls that models saw.
local RANKS = {}
for rank, key in ipairs {
  "role",
  "content",
  "type",
  "function",
  "name",
  "description",
  "parameters",
  "arguments",
  "properties",
  "required",
} do
  RANKS[key] = rank
end

---@param a any
---@param b any
---@return boolean
local function is_before(a, b)
  local first, second = RANKS[a] or math.huge, RANKS[b] or math.huge
  return first < second or first == second and tostring(a) < tostring(b)
end

---@param object table
---@return any[]
local function keys_of(object)
  if json.is_ordered(object) then
    return json.keys(object)
  end
  local keys = {}
  for key in next, object do
    keys[#keys + 1] = key
  end
  table.sort(keys, is_before)
  return keys
end

---Copies plain data, so that a template holds nothing that leads to a script's objects.
---@param value any
---@param name string the variable's, for messages
---@param depth integer
---@return any
function values.import(value, name, depth)
  local lua_type = type(value)
  limits.spend(1)
  if lua_type == "string" then
    return utf8.len(value) and value or limits.fail("'%s' holds text that is not UTF-8", name)
  elseif lua_type == "number" or lua_type == "boolean" then
    return value
  elseif value == json.null then
    return NONE
  elseif lua_type ~= "table" then
    limits.fail("'%s' holds %s; a template takes only data", name, errors.show(value))
  end
  depth = limits.descend(depth)
  local is_object = value == json.empty_object or json.is_ordered(value)
  if not is_object and (rawget(value, 1) ~= nil or next(value) == nil) then
    local list = {}
    for i = 1, rawlen(value) do
      list[i] = values.import(rawget(value, i), name, depth)
    end
    return new("list", list)
  end
  local dict = values.dict()
  for _, key in ipairs(keys_of(value)) do
    values.put(dict, values.import(key, name, depth), values.import(value[key], name, depth))
  end
  return dict
end

return values
