-- Reads a template's statements, and turns each into a Lua closure that writes to an output.
local errors = require "npp.errors"
local expressions = require "npp.jinja.expressions"
local limits = require "npp.jinja.limits"
local show = require "npp.jinja.show"
local values = require "npp.jinja.values"

local is_true, spend = values.is_true, limits.spend

local statements = {}

---@alias npp.jinja.Statement fun(scope: npp.jinja.Scope, output: npp.jinja.Output): string?
---  it returns "break" or "continue" to the loop around it

local TOKENS_PER_STEP = 4

---@type table<string, fun(parser: npp.jinja.Parser): npp.jinja.Statement>
local TAGS = {}

---@param outer npp.jinja.Scope
---@return npp.jinja.Scope
local function inner_scope(outer)
  return setmetatable({}, { __index = outer })
end

---Reads an expression, which pays for its size each time that it is evaluated.
---@param parser npp.jinja.Parser
---@param read fun(parser: npp.jinja.Parser, argument: any): npp.jinja.Node
---@param argument? any
---@return npp.jinja.Expression
local function expression(parser, read, argument)
  local first, line = parser.at, parser.tokens[parser.at].line
  local evaluate = expressions.compile(read(parser, argument), parser.in_condition)
  local cost = 1 + (parser.at - first) // TOKENS_PER_STEP
  return function(scope)
    spend(cost, line)
    return evaluate(scope)
  end
end

---@param parser npp.jinja.Parser
---@return npp.jinja.Statement
local function statement(parser)
  local token = parser:next()
  if token.type == "data" then
    return function(_, output)
      output:write(token.value)
    end
  elseif token.value == "{{" then
    local evaluate = expression(parser, parser.tuple)
    parser:expect "}}"
    return function(scope, output)
      output:write(show.str(evaluate(scope)))
    end
  end
  local name = parser:name()
  if not TAGS[name] then
    local is_misplaced = name:find "^end" or name == "else" or name == "elif"
    limits.fail(
      "the tag %s is %s",
      errors.show(name),
      is_misplaced and "out of place" or "not supported"
    )
  end
  local run = TAGS[name](parser)
  parser:expect "%}"
  return run
end

---Reads statements up to one of the named tags, or else to the end of the template.
---@param parser npp.jinja.Parser
---@param ends? string[]
---@return npp.jinja.Statement
function statements.read(parser, ends)
  local list = {}
  while true do
    local is_over = parser.tokens[parser.at].type == "end"
    if is_over and ends then
      parser:unexpected(("{%% %s %%}"):format(ends[#ends]))
    end
    for _, name in ipairs(ends or {}) do
      is_over = is_over or parser:sees "{%" and parser:sees(name, 1)
    end
    if is_over then
      break
    end
    list[#list + 1] = statement(parser)
  end
  local cost = 1 + #list // TOKENS_PER_STEP
  return function(scope, output)
    spend(cost)
    for i = 1, #list do
      local jump = list[i](scope, output)
      if jump then
        return jump
      end
    end
  end
end

---Reads the rest of a tag, its body, and the name of the tag that ends that.
---@param parser npp.jinja.Parser
---@param ends string[]
---@param in_loop? boolean whether `break` may stand there
---@return npp.jinja.Statement body
---@return string end
local function body_of(parser, ends, in_loop)
  local was_in_loop = parser.in_loop
  parser:accept ":"
  parser:expect "%}"
  parser.in_loop = in_loop
  local body = parser:nested(statements.read, ends)
  parser.in_loop = was_in_loop
  parser:next()
  return body, parser:name()
end

---Reads `a`, `a, b`, `(a, b), c` or `namespace.a`.
---@param parser npp.jinja.Parser
---@return fun(scope: npp.jinja.Scope, value: any) assign
local function target(parser)
  local parts, is_tuple = {}, false
  repeat
    if parser:accept "(" then
      parts[#parts + 1] = parser:nested(target)
      parser:expect ")"
    else
      local name = parser:name()
      local field = parser:accept "." and parser:name()
      parts[#parts + 1] = function(scope, value)
        if not field then
          scope[name] = value
        elseif values.kind(scope[name]) == "namespace" then
          scope[name].map[field] = value
        else
          limits.fail("cannot set '%s.%s': only a namespace can be changed", name, field)
        end
      end
    end
    is_tuple = is_tuple or parser:sees ","
  until not parser:accept "," or parser:sees ")" or parser:sees "in"
  return not is_tuple and parts[1]
    or function(scope, value)
      local items = values.items(value)
      if #items ~= #parts then
        limits.fail("cannot unpack %d values into %d names", #items, #parts)
      end
      for i, assign in ipairs(parts) do
        assign(scope, items[i])
      end
    end
end

TAGS["if"] = function(parser)
  local tests, bodies, was_in_condition, ending = {}, {}, parser.in_condition, "elif"
  parser.in_condition = true
  while ending ~= "endif" do
    local ends = ending == "else" and { "endif" } or { "elif", "else", "endif" }
    tests[#tests + 1] = ending == "elif" and expression(parser, parser.tuple, true)
    bodies[#tests], ending = body_of(parser, ends, parser.in_loop)
  end
  parser.in_condition = was_in_condition
  return function(scope, output)
    for i = 1, #tests do
      if not tests[i] or is_true(tests[i](scope)) then
        return bodies[i](scope, output)
      end
    end
  end
end

---Runs one round of a loop. The outermost round that is on a subject has its text noted. The
---subject is its item or, in a loop over indices, the first that it sets a variable to.
---@param body npp.jinja.Statement
---@param scope npp.jinja.Scope
---@param output npp.jinja.Output
---@param item any
---@return string? jump
local function run_round(body, scope, output, item)
  local rendering = output.rendering
  local outer, position, count = rendering.turn, output.position, #output
  if outer and outer.subject then
    return body(scope, output)
  end
  local turn = { subject = rendering.is_subject(item) and item or nil }
  rendering.turn = turn
  local jump = body(scope, output)
  rendering.turn = outer
  if turn.subject then
    output:note(position, count, turn.subject)
  end
  return jump
end

TAGS["for"] = function(parser)
  local assign = target(parser)
  parser:expect "in"
  local source = expression(parser, parser.tuple, true)
  local test = parser:accept "if" and expression(parser, parser.expression)
  if parser:accept "recursive" then
    limits.fail "recursive loops are not supported"
  end
  local body, ending = body_of(parser, { "else", "endfor" }, true)
  local fallback = ending == "else" and body_of(parser, { "endfor" }, parser.in_loop)
  return function(scope, output)
    local items, meta = values.items(source(scope)), { __index = scope }
    if test then
      local kept, trial = {}, setmetatable({}, meta)
      for _, item in ipairs(items) do
        assign(trial, item)
        if is_true(test(trial)) then
          kept[#kept + 1] = item
        end
      end
      items = kept
    end
    local loop, completed = values.new("loop", { items = items }), false
    for index = 1, #items do
      local round = setmetatable({ loop = loop }, meta) -- what a round sets ends with it
      loop.index = index
      assign(round, items[index])
      local jump = run_round(body, round, output, items[index])
      completed = completed or not jump -- Jinja runs `else` unless a round reached its end
      if jump == "break" then
        break
      end
    end
    return fallback and not completed and fallback(inner_scope(scope), output) or nil
  end
end

for _, jump in ipairs { "break", "continue" } do
  TAGS[jump] = function(parser)
    if not parser.in_loop then
      limits.fail("'%s' is outside a loop", jump)
    end
    return function()
      return jump
    end
  end
end

---Reads a block's filters and its body.
---@param parser npp.jinja.Parser
---@param ending string
---@param has_filter? any whether a filter's name comes next
---@return fun(scope: npp.jinja.Scope, output: npp.jinja.Output): any
local function filtered_block(parser, ending, has_filter)
  local apply = expression(parser, function()
    local node = { kind = "name", name = "the block" }
    while has_filter do
      node, has_filter = parser:filter(node), parser:accept "|"
    end
    return node
  end)
  local body = body_of(parser, { ending })
  return function(scope, output)
    scope = inner_scope(scope)
    scope["the block"] = output:capture(body, scope)
    return apply(scope)
  end
end

function TAGS.set(parser)
  local assign = target(parser)
  local evaluate = parser:accept "=" and expression(parser, parser.tuple)
    or filtered_block(parser, "endset", parser:accept "|")
  return function(scope, output)
    local value, rendering = evaluate(scope, output), output.rendering
    if rendering.turn and not rendering.turn.subject and rendering.is_subject(value) then
      rendering.turn.subject = value
    end
    assign(scope, value)
  end
end

function TAGS.filter(parser)
  local evaluate = filtered_block(parser, "endfilter", true)
  return function(scope, output)
    output:write(show.str(evaluate(scope, output)))
  end
end

function TAGS.with(parser)
  local assigners, sources = {}, {}
  while not parser:sees "%}" and (#sources == 0 or parser:accept ",") do
    table.insert(assigners, target(parser))
    parser:expect "="
    table.insert(sources, expression(parser, parser.expression))
  end
  local body = body_of(parser, { "endwith" }, parser.in_loop)
  return function(scope, output)
    local inner = inner_scope(scope)
    for i, assign in ipairs(assigners) do
      assign(inner, sources[i](scope))
    end
    return body(inner, output)
  end
end

function TAGS.generation(parser)
  local body = body_of(parser, { "endgeneration" })
  parser.has_generation = true
  return function(scope, output)
    local position, count = output.position, #output
    body(inner_scope(scope), output)
    output:note(position, count)
  end
end

---@class npp.jinja.Macro
---@field name string
---@field parameters string[]
---@field defaults table<string, npp.jinja.Expression>
---@field uses table<string, boolean> whether its body reads `varargs`, and `kwargs`

---@param macro npp.jinja.Macro
---@param scope npp.jinja.Scope new, for one call
---@param arguments any[]
---@param keywords? npp.jinja.Dict
local function bind(macro, scope, arguments, keywords)
  local given, count, spare = {}, #macro.parameters, values.dict()
  spend(count + 1)
  for i, name in ipairs(macro.parameters) do
    scope[name], given[name] = values.UNDEFINED, arguments[i]
  end
  for _, pair in ipairs(keywords and values.pairs(keywords) or {}) do
    if rawget(scope, pair[1]) ~= nil and given[pair[1]] == nil then
      given[pair[1]] = pair[2]
    else
      values.put(spare, pair[1], pair[2])
    end
  end
  if #arguments > count and not macro.uses.varargs then
    limits.fail("the macro '%s' takes at most %d arguments", macro.name, count)
  elseif spare.keys[1] and not macro.uses.kwargs then
    limits.fail(
      "the macro '%s' has the unknown or repeated argument '%s'",
      macro.name,
      spare.keys[1]
    )
  end
  scope.varargs = values.new("tuple", table.move(arguments, count + 1, #arguments, 1, {}))
  scope.kwargs = spare
  for name, value in pairs(given) do
    scope[name] = value
  end
  for _, name in ipairs(macro.parameters) do
    if given[name] == nil and macro.defaults[name] then
      scope[name] = macro.defaults[name](scope)
    end
  end
end

function TAGS.macro(parser)
  local macro = { name = parser:name(), parameters = {}, defaults = {}, uses = {} }
  parser:expect "("
  parser:each_until(")", function()
    local name = parser:name()
    table.insert(macro.parameters, name)
    macro.defaults[name] = parser:accept "=" and expression(parser, parser.expression)
  end)
  local first = parser.at
  local body = body_of(parser, { "endmacro" })
  for _, name in ipairs { "varargs", "kwargs" } do
    macro.uses[name] = (parser.last_use[name] or 0) > first
  end
  return function(scope, output)
    local rendering = output.rendering
    scope[macro.name] = function(arguments, keywords)
      rendering.calls = rendering.calls + 1
      if rendering.calls > limits.CALL_DEPTH then
        limits.fail("macros call each other more than %d deep", limits.CALL_DEPTH)
      end
      local inner = inner_scope(scope)
      bind(macro, inner, arguments, keywords)
      local text = output:capture(body, inner)
      rendering.calls = rendering.calls - 1
      return text
    end
  end
end

return statements
