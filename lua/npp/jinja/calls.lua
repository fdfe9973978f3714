-- How functions, methods, filters and tests take their arguments.
local limits = require "npp.jinja.limits"
local values = require "npp.jinja.values"

local calls = {}

---@alias npp.jinja.Callable fun(arguments: any[], keywords?: npp.jinja.Dict): any

---Gives a Lua function Python's way of being called. An argument that is left out arrives as nil.
---@param parameters string their names, with spaces between; a method's object is the first
---@param body function
---@return npp.jinja.Callable
function calls.define(parameters, body)
  local places, count = {}, 0
  for name in parameters:gmatch "%S+" do
    count = count + 1
    places[name] = count
  end
  return function(arguments, keywords)
    if #arguments > count then
      limits.fail "a call has too many arguments"
    end
    for _, name in ipairs(keywords and keywords.keys or {}) do
      if not places[name] or arguments[places[name]] ~= nil then
        limits.fail("a call has the unknown or repeated argument '%s'", name)
      end
      arguments[places[name]] = keywords and keywords.map[name]
    end
    return body(table.unpack(arguments, 1, count))
  end
end

---@param value any
---@param default any
---@return any value unless it is nil; false is a value
function calls.otherwise(value, default)
  if value == nil then
    return default
  end
  return value
end

---@param value any an argument, which may have been left out
---@return boolean
function calls.flag(value)
  return value ~= nil and values.is_true(value)
end

return calls
