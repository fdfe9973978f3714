-- Python's binary operators and comparisons, by their symbols.
local limits = require "npp.jinja.limits"
local show = require "npp.jinja.show"
local text = require "npp.jinja.text"
local values = require "npp.jinja.values"

local kind_of, unmarked = values.kind, values.unmarked

---@type table<string, fun(a: any, b: any): any>
local operators = {}

---@param symbol string
---@param a any
---@param b any
local function mismatch(symbol, a, b)
  limits.fail("'%s' cannot take %s and %s", symbol, values.describe(a), values.describe(b))
end

---@param a any
---@param b any
---@param depth? integer
---@return boolean
local function equal(a, b, depth)
  a, b = values.number(a) or unmarked(a), values.number(b) or unmarked(b)
  if type(a) ~= "table" or type(b) ~= "table" or a == b then
    return values.key(a) == b
  end
  local kind = kind_of(a)
  if
    kind ~= kind_of(b) or kind ~= "dict" and (not values.SEQUENCES[kind] or kind == "generator")
  then
    return false
  end
  local items = values.items(a)
  depth = limits.descend(depth or 0)
  for i, item in ipairs(items) do
    local left, right = item, b[i]
    if kind == "dict" then
      left, right = a.map[item], b.map[values.key(item)]
    end
    if not equal(left, right, depth) then
      return false
    end
  end
  return #items == #(b.keys or b)
end

---@param a any
---@param b any
---@param depth? integer
---@return boolean
local function less(a, b, depth)
  a, b = values.number(a) or unmarked(a), values.number(b) or unmarked(b)
  local kind = kind_of(a)
  if kind == kind_of(b) and (kind == "number" or kind == "string") then
    limits.text(kind == "string" and #a or 0)
    return a < b -- the launcher leaves the collation at "C", which is the order of code points
  elseif kind ~= kind_of(b) or kind ~= "list" and kind ~= "tuple" then
    mismatch("<", a, b)
  end
  for i, item in ipairs(values.items(a)) do
    if i <= #b and not equal(item, b[i]) then
      return less(item, b[i], limits.descend(depth or 0))
    end
  end
  return #a < #b
end

operators["=="], operators["<"] = equal, less

operators["!="] = function(a, b)
  return not equal(a, b)
end

operators[">"] = function(a, b)
  return less(b, a)
end

operators["<="] = function(a, b)
  return less(a, b) or equal(a, b)
end

operators[">="] = function(a, b)
  return less(b, a) or equal(a, b)
end

operators["in"] = function(item, container)
  item, container = values.key(item), unmarked(container)
  if type(container) == "string" then
    return text.find(container, values.expect(item, "string")) ~= nil
  elseif kind_of(container) == "dict" then
    return container.map[item] ~= nil
  end
  for _, candidate in ipairs(values.items(container)) do
    if equal(candidate, item) then
      return true
    end
  end
  return false
end

operators["not in"] = function(item, container)
  return not operators["in"](item, container)
end

---@param a string
---@param b string
---@return string
local function concatenate(a, b)
  limits.text(#a + #b)
  return a .. b
end

operators["~"] = function(a, b)
  return concatenate(show.str(a), show.str(b))
end

---@param symbol string
---@param compute fun(a: number, b: number): number
---@param otherwise? fun(a: any, b: any): any for other operands; it gives nil to refuse them
local function arithmetic(symbol, compute, otherwise)
  operators[symbol] = function(a, b)
    local x, y = values.number(a), values.number(b)
    if not (x and y) then
      return otherwise and otherwise(a, b) or mismatch(symbol, a, b)
    elseif y == 0 and symbol:find "^[/%%]" then
      limits.fail "division by zero"
    end
    local result = compute(x, y)
    if math.type(result) == "integer" and math.abs(compute(x + 0.0, y)) >= 2 ^ 63 then
      limits.fail "integers beyond 64 bits are not supported"
    end
    return result
  end
end

---@param a any
---@param b any
---@return any
local function add_sequences(a, b)
  if type(a) == "string" and type(b) == "string" then
    return concatenate(a, b)
  elseif type(unmarked(a)) == "string" and type(unmarked(b)) == "string" then
    local joined = concatenate(a.text or text.escape(a), b.text or text.escape(b))
    return values.new("markup", { text = joined })
  end
  local kind = kind_of(a)
  if kind == kind_of(b) and (kind == "list" or kind == "tuple") then
    limits.spend((#a + #b) // 4)
    return values.new(kind, table.move(b, 1, #b, #a + 1, table.move(a, 1, #a, 1, {})))
  end
end

---@param a any
---@param b any
---@return any
local function repeat_sequence(a, b)
  local sequence, count = a, values.number(b)
  if not count then
    sequence, count = b, values.number(a)
  end
  local kind = math.type(count) == "integer" and kind_of(sequence)
  if kind == "string" or kind == "list" or kind == "tuple" then
    count = #sequence > 0 and math.max(count or 0, 0) or 0
    if kind == "string" then
      limits.text(#sequence * (count + 0.0))
      return sequence:rep(count)
    end
    limits.spend(#sequence * (count + 0.0))
    local copy = {}
    for _ = 1, count do
      table.move(sequence, 1, #sequence, #copy + 1, copy)
    end
    return values.new(kind, copy)
  end
end

arithmetic("+", function(a, b)
  return a + b
end, add_sequences)

arithmetic("-", function(a, b)
  return a - b
end)

arithmetic("*", function(a, b)
  return a * b
end, repeat_sequence)

arithmetic("/", function(a, b)
  return a / b
end)

arithmetic("//", function(a, b)
  return a // b
end)

arithmetic("%", function(a, b)
  return a % b
end, function(format, arguments)
  return type(format) == "string" and show.printf(format, arguments) or nil
end)

arithmetic("**", function(a, b)
  if math.type(a) ~= "integer" or math.type(b) ~= "integer" or b < 0 then
    return a ^ b
  end
  local power = 1
  for _ = 1, b > 64 and 64 + b % 2 or b do -- only 0, 1 and -1 fit beyond that
    power = power * a
  end
  return power
end)

return operators
