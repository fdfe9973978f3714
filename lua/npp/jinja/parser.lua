-- Reads expressions from a template's tokens into trees, with Jinja's precedence.
local errors = require "npp.errors"
local limits = require "npp.jinja.limits"
local values = require "npp.jinja.values"

---Its operands are its list part.
---@class npp.jinja.Node
---@field kind string
---@field [any] any

---@class npp.jinja.Parser
---@field tokens npp.jinja.Token[]
---@field at integer
---@field depth integer
---@field last_use table<string, integer> where each variable was last read
---@field in_loop? boolean
---@field in_condition? boolean
---@field has_generation? boolean
local Parser = {}
Parser.__index = Parser

local CONSTANTS = { ["true"] = true, True = true, ["false"] = false, False = false }
CONSTANTS.none, CONSTANTS.None = values.NONE, values.NONE

-- From the loosest to the tightest. All group from the left, ** too.
local ARITHMETIC = { { "+", "-" }, { "~" }, { "*", "/", "//", "%" }, { "**" } }

---@param tokens npp.jinja.Token[]
---@return npp.jinja.Parser
function Parser.new(tokens)
  return setmetatable({ tokens = tokens, at = 1, depth = 0, last_use = {} }, Parser)
end

---@param word string a name or a symbol
---@param ahead? integer
---@return boolean
function Parser:sees(word, ahead)
  local token = self.tokens[self.at + (ahead or 0)]
  return token and token.value == word and (token.type == "name" or token.type == "symbol")
end

---@return npp.jinja.Token
function Parser:next()
  local token = self.tokens[self.at]
  self.at = math.min(self.at + 1, #self.tokens)
  limits.spend(0, token.line)
  return token
end

---@param ... string
---@return string? word the one of them that came next
function Parser:accept(...)
  for i = 1, select("#", ...) do
    if self:sees((select(i, ...))) then
      return self:next().value
    end
  end
end

---@param wanted string
function Parser:unexpected(wanted)
  local token = self:next()
  local found = token.type == "end" and token.value or errors.show(token.value)
  limits.fail("expected %s, not %s", wanted, found)
end

---@param word string
function Parser:expect(word)
  if not self:accept(word) then
    self:unexpected("'" .. word .. "'")
  end
end

---@return string
function Parser:name()
  if self.tokens[self.at].type ~= "name" then
    self:unexpected "a name"
  end
  return self:next().value
end

---Calls a method that may come back to its caller, and so counts towards the depth.
---@param method function
---@param ... any
---@return any
function Parser:nested(method, ...)
  self.depth = limits.descend(self.depth)
  local result = method(self, ...)
  self.depth = self.depth - 1
  return result
end

---Reads items with commas between them, and the closing bracket.
---@param closer string
---@param read fun()
function Parser:each_until(closer, read)
  while not self:accept(closer) do
    read()
    if not self:sees(closer) and not self:accept "," then
      self:unexpected(("',' or '%s'"):format(closer))
    end
  end
end

---Appends arguments to a node's operands, if a bracket follows. `names` is for the last of them:
---each one's keyword, or the stars before it.
---@param node npp.jinja.Node
---@return npp.jinja.Node node
function Parser:arguments(node)
  node.names = {}
  if self:accept "(" then
    self:each_until(")", function()
      local stars = self:accept("*", "**")
      if stars or self:sees("=", 1) then
        table.insert(node.names, stars or self:name())
        self:accept "="
      elseif #node.names > 0 then
        limits.fail "an argument without a name follows one with a name"
      end
      table.insert(node, self:expression())
    end)
  end
  return node
end

---@return npp.jinja.Node
function Parser:primary()
  local token = self.tokens[self.at]
  if token.type == "name" then
    self.last_use[token.value] = self.at
    local constant = CONSTANTS[self:next().value]
    return constant == nil and { kind = "name", name = token.value }
      or { kind = "constant", value = constant }
  elseif token.type == "literal" then
    local parts = { self:next().value }
    while type(parts[1]) == "string" and self.tokens[self.at].type == "literal" do
      parts[#parts + 1] = type(self.tokens[self.at].value) == "string" and self:next().value
        or self:unexpected "an operator"
    end
    return { kind = "constant", value = parts[2] and table.concat(parts) or parts[1] }
  end
  local opener = self:accept("(", "[", "{") or self:unexpected "an expression"
  if opener == "(" then
    local node = self:sees ")" and { kind = "tuple" } or self:tuple()
    self:expect ")"
    return node
  end
  local node = { kind = opener == "[" and "list" or "dict" }
  self:each_until(opener == "[" and "]" or "}", function()
    table.insert(node, self:expression())
    if opener == "{" then
      self:expect ":"
      table.insert(node, self:expression())
    end
  end)
  return node
end

---@param object npp.jinja.Node
---@return npp.jinja.Node
function Parser:subscript(object)
  local node = { kind = "item", object }
  repeat
    local is_absent = self:sees ":" or #node > 1 and self:sees "]"
    table.insert(node, is_absent and { kind = "constant", value = values.NONE } or self:tuple())
  until #node == 4 or not self:accept ":"
  node.kind = #node > 2 and "slice" or "item"
  self:expect "]"
  return node
end

---@param node npp.jinja.Node
---@return npp.jinja.Node
function Parser:postfix(node)
  while true do
    if self:accept "." then
      node = math.type(self.tokens[self.at].value) == "integer"
          and { kind = "item", node, self:primary() }
        or { kind = "attribute", node, name = self:name() }
    elseif self:accept "[" then
      node = self:subscript(node)
    elseif self:sees "(" then
      node = self:arguments { kind = "call", node }
    else
      return node
    end
  end
end

---@param operand npp.jinja.Node
---@return npp.jinja.Node
function Parser:filter(operand)
  return self:arguments { kind = "filter", operand, name = self:name() }
end

---@param operand npp.jinja.Node
---@return npp.jinja.Node
function Parser:test(operand)
  local is_negated = self:accept "not"
  local node = { kind = "test", operand, name = self:name(), names = {} }
  local type = self.tokens[self.at].type
  if self:sees "(" then
    self:arguments(node)
  elseif type == "literal" or type == "name" or self:sees "[" or self:sees "{" then
    if not (self:sees "else" or self:sees "or" or self:sees "and") then
      node[2] = self:postfix(self:primary())
    end
  end
  return is_negated and { kind = "not", node } or node
end

---@param without_filters? boolean
---@return npp.jinja.Node
function Parser:unary(without_filters)
  local sign = self:accept("-", "+")
  local node = sign and { kind = "sign", self:nested(self.unary, true), operator = sign }
  node = self:postfix(node or self:primary())
  while not without_filters and (self:sees "|" or self:sees "is") do
    node = self:next().value == "|" and self:filter(node) or self:test(node)
  end
  return node
end

---@param level integer in ARITHMETIC
---@return npp.jinja.Node
function Parser:arithmetic(level)
  if not ARITHMETIC[level] then
    return self:unary()
  end
  local node = self:arithmetic(level + 1)
  while true do
    local operator = self:accept(table.unpack(ARITHMETIC[level]))
    if not operator then
      return node
    end
    node = { kind = "binary", node, self:arithmetic(level + 1), operator = operator }
  end
end

---@return npp.jinja.Node
function Parser:comparison()
  if self:accept "not" then
    return { kind = "not", self:nested(self.comparison) }
  end
  local node = { kind = "comparison", self:arithmetic(1), operators = {} }
  while true do
    local prefix = self:sees("in", 1) and self:accept "not" and "not " or ""
    local operator = self:accept("==", "!=", "<", "<=", ">", ">=", "in")
    if not operator then
      return #node > 1 and node or node[1]
    end
    table.insert(node.operators, prefix .. operator)
    table.insert(node, self:arithmetic(1))
  end
end

---@param word "or"|"and"
---@return npp.jinja.Node
function Parser:logic(word)
  local node
  repeat
    local operand = word == "or" and self:logic "and" or self:comparison()
    node = node and { kind = word, node, operand } or operand
  until not self:accept(word)
  return node
end

---@param without_if? boolean an `if` that follows belongs to the statement
---@return npp.jinja.Node
function Parser:expression(without_if)
  local node = self:nested(self.logic, "or")
  while not without_if and self:accept "if" do
    node = { kind = "conditional", node, self:nested(self.logic, "or") }
    node[3] = self:accept "else" and self:nested(self.expression) or nil
  end
  return node
end

---An expression, or several with commas.
---@param without_if? boolean
---@return npp.jinja.Node
function Parser:tuple(without_if)
  local node = { kind = "tuple", self:expression(without_if) }
  if not self:sees "," then
    return node[1]
  end
  while self:accept "," and not (self:sees ")" or self:sees "}}" or self:sees "%}") do
    table.insert(node, self:expression(without_if))
  end
  return node
end

return Parser
