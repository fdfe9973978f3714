-- Turns an expression's tree into a Lua closure, which takes the variables in scope.
local filters = require "npp.jinja.filters"
local limits = require "npp.jinja.limits"
local members = require "npp.jinja.members"
local operators = require "npp.jinja.operators"
local tests = require "npp.jinja.tests"
local values = require "npp.jinja.values"

local is_true, UNDEFINED = values.is_true, values.UNDEFINED

local expressions = {}

---@alias npp.jinja.Scope table<string, any> the outer scopes are behind its __index
---@alias npp.jinja.Expression fun(scope: npp.jinja.Scope): any

---@param node npp.jinja.Node
---@return string? path as in "message.content", if it is that simple
local function path_of(node)
  local key = node.name or node.kind == "item" and node[2].value
  if node.kind == "name" then
    return node.name
  elseif (node.kind == "attribute" or node.kind == "item") and key and type(key) ~= "table" then
    local format = type(key) == "number" and "%s[%s]" or "%s.%s"
    return format:format(path_of(node[1]) or "(...)", key)
  end
end

---@param node npp.jinja.Node
---@param evaluate npp.jinja.Expression
---@return npp.jinja.Expression evaluate which raises rather than give an undefined value
local function defined(node, evaluate)
  if node.kind == "constant" or node.kind == "binary" then
    return evaluate
  end
  return function(scope)
    local value = evaluate(scope)
    if value == UNDEFINED then
      limits.fail("'%s' is undefined", path_of(node) or "a value")
    end
    return value
  end
end

---@param operands npp.jinja.Expression[]
---@param first integer
---@param last integer
---@param scope npp.jinja.Scope
---@return any[]
local function evaluate_all(operands, first, last, scope)
  local results = {}
  for i = first, last do
    results[i - first + 1] = operands[i](scope)
  end
  return results
end

---@param node npp.jinja.Node a call, a filter or a test
---@param operands npp.jinja.Expression[]
---@param first integer the operand that is the first argument
---@return fun(scope: npp.jinja.Scope): any[], npp.jinja.Dict?
local function arguments_of(node, operands, first)
  local last = #operands - #node.names
  return function(scope)
    local arguments, keywords = evaluate_all(operands, first, last, scope), nil
    for i, name in ipairs(node.names) do
      local value = operands[last + i](scope)
      if name == "*" then
        local items = values.items(value)
        table.move(items, 1, #items, #arguments + 1, arguments)
      else
        local given = name == "**" and values.pairs(values.expect(value, "dict"))
        for _, pair in ipairs(given or { { name, value } }) do
          keywords = keywords or values.dict()
          values.put(keywords, values.expect(pair[1], "string"), pair[2])
        end
      end
    end
    return arguments, keywords
  end
end

-- Each makes a node's closure from those of its operands.
---@type table<string, fun(node: npp.jinja.Node, operands: function[], lazy?: boolean): function>
local KINDS = {}

function KINDS.constant(node)
  local value = node.value
  return function()
    return value
  end
end

function KINDS.name(node)
  local name = node.name
  return function(scope)
    local value = scope[name]
    return value == nil and UNDEFINED or value
  end
end

function KINDS.list(node, operands)
  return function(scope)
    return values.new(node.kind, evaluate_all(operands, 1, #operands, scope))
  end
end
KINDS.tuple = KINDS.list

function KINDS.dict(_, operands)
  return function(scope)
    local dict = values.dict()
    for i = 1, #operands, 2 do
      values.put(dict, operands[i](scope), operands[i + 1](scope))
    end
    return dict
  end
end

function KINDS.attribute(node, operands)
  local object, name = defined(node[1], operands[1]), node.name
  return function(scope)
    return members.attribute(object(scope), name)
  end
end

function KINDS.item(node, operands)
  local object, key = defined(node[1], operands[1]), operands[2]
  return function(scope)
    return members.item(object(scope), key(scope))
  end
end

function KINDS.slice(node, operands)
  local object = defined(node[1], operands[1])
  return function(scope)
    return members.slice(object(scope), table.unpack(evaluate_all(operands, 2, #operands, scope)))
  end
end

function KINDS.call(node, operands)
  local arguments = arguments_of(node, operands, 2)
  return function(scope)
    local callee = operands[1](scope)
    if type(callee) ~= "function" then
      limits.fail("'%s' is not a function that a template can call", path_of(node[1]) or "a value")
    end
    return callee(arguments(scope))
  end
end

function KINDS.filter(node, operands, lazy)
  local function refuse()
    limits.fail("the %s '%s' is not supported", node.kind, node.name)
  end
  local callable = (node.kind == "filter" and filters or tests)[node.name]
    or lazy and refuse
    or refuse()
  local arguments = arguments_of(node, operands, 1)
  return function(scope)
    return callable(arguments(scope))
  end
end
KINDS.test = KINDS.filter

function KINDS.sign(node, operands)
  local operand, factor = defined(node[1], operands[1]), node.operator == "-" and -1 or 1
  return function(scope)
    local value = operand(scope)
    return (values.number(value) or values.expect(value, "integer")) * factor
  end
end

function KINDS.binary(node, operands)
  local operator, left, right = operators[node.operator], operands[1], operands[2]
  if node.operator ~= "~" then
    left, right = defined(node[1], left), node.operator == "%" and right or defined(node[2], right)
  end
  return function(scope)
    return operator(left(scope), right(scope))
  end
end

function KINDS.comparison(node, operands)
  local symbols = node.operators
  return function(scope)
    local left = operands[1](scope)
    for i = 1, #symbols do
      local right = operands[i + 1](scope)
      if not operators[symbols[i]](left, right) then
        return false
      end
      left = right
    end
    return true
  end
end

KINDS["not"] = function(_, operands)
  return function(scope)
    return not is_true(operands[1](scope))
  end
end

KINDS["or"] = function(node, operands)
  local decisive, left, right = node.kind == "or", operands[1], operands[2]
  return function(scope)
    local value = left(scope)
    if is_true(value) == decisive then
      return value
    end
    return right(scope)
  end
end
KINDS["and"] = KINDS["or"]

function KINDS.conditional(_, operands)
  return function(scope)
    local chosen = operands[is_true(operands[2](scope)) and 1 or 3]
    return not chosen and UNDEFINED or chosen(scope)
  end
end

---@param node npp.jinja.Node
---@param lazy? boolean it is under a condition, where an unknown filter is an error only if reached
---@param depth? integer
---@return npp.jinja.Expression
function expressions.compile(node, lazy, depth)
  local operands = {}
  lazy, depth = lazy or node.kind == "conditional", limits.descend(depth or 0)
  for i, operand in ipairs(node) do
    operands[i] = expressions.compile(operand, lazy, depth)
  end
  return KINDS[node.kind](node, operands, lazy)
end

return expressions
