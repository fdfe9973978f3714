-- The Jinja of chat templates, set up as transformers sets it up. A template becomes closures,
-- never Lua code, and sees only copies of its variables and the functions below.
local Output = require "npp.jinja.output"
local Parser = require "npp.jinja.parser"
local calls = require "npp.jinja.calls"
local lexer = require "npp.jinja.lexer"
local limits = require "npp.jinja.limits"
local show = require "npp.jinja.show"
local statements = require "npp.jinja.statements"
local values = require "npp.jinja.values"

local jinja = {}

---@type table<string, npp.jinja.Callable>
local GLOBALS = {}

function GLOBALS.dict(arguments, keywords)
  local dict = values.dict()
  for _, source in ipairs { calls.otherwise(arguments[1], values.UNDEFINED), keywords } do
    local is_dict = values.kind(source) == "dict"
    for _, pair in ipairs(is_dict and values.pairs(source) or values.items(source)) do
      local items = values.items(pair)
      if #items ~= 2 then
        limits.fail "a dict is made of pairs"
      end
      values.put(dict, items[1], items[2])
    end
  end
  return dict
end

function GLOBALS.namespace(arguments, keywords)
  return values.new("namespace", { map = GLOBALS.dict(arguments, keywords).map })
end

GLOBALS.range = calls.define("start stop step", function(start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop = values.expect(start, "integer"), values.expect(stop, "integer")
  step = values.optional(step, "integer") or 1
  local count = step ~= 0 and math.ceil((stop + 0.0 - start) / step) or math.huge
  if count > limits.RANGE then
    limits.fail("a range has more than %d items", limits.RANGE)
  end
  local items = {}
  for i = 1, count do
    items[i] = start + (i - 1) * step
  end
  limits.spend(#items // 4)
  return values.new("range", items)
end)

GLOBALS.raise_exception = calls.define("message", function(message)
  local said = show.str(calls.otherwise(message, "")):sub(1, 1000):gsub("[\0-\31\127]", " ")
  limits.fail("the template says: %s", said)
end)

GLOBALS.strftime_now = calls.define("format", function(format)
  limits.spend(#values.expect(format, "string"))
  local now = os.time()
  local written = show.str(format):gsub("%%(%-?)(.)", function(unpadded, letter)
    local ok, field = pcall(os.date, "%" .. letter, now)
    if not ok then
      limits.fail "strftime_now: this format is not supported"
    end
    return letter:find "[zZ]" and "" -- Python's time has no zone
      or unpadded == "" and field
      or (tostring(field):gsub("^[0 ]+(%d)", "%1"))
  end)
  limits.text(#written)
  return written
end)

---@class npp.Template
---@field name string
---@field has_generation boolean whether it has `{% generation %}` blocks
---@field private body npp.jinja.Statement
local Template = {}
Template.__index = Template

---@param source string
---@param name string for messages
---@return npp.Template
function jinja.compile(source, name)
  limits.start(name)
  if #source > limits.SOURCE_BYTES then
    limits.fail("the template is longer than %d MiB", limits.SOURCE_BYTES >> 20)
  elseif not utf8.len(source) then
    limits.fail "the template is not UTF-8"
  end
  local parser = Parser.new(lexer.tokens(source))
  local template = { name = name, body = statements.read(parser) }
  template.has_generation = parser.has_generation or false
  return setmetatable(template, Template)
end

---@param variables table<string, any> plain data, with `json.null` for none
---@param key? string a dict with this key is a subject: what a loop writes for it is a span
---@return string text
---@return npp.jinja.Span[] spans of the `generation` blocks and the subjects
function Template:render(variables, key)
  limits.start(self.name)
  local scope = setmetatable({}, { __index = GLOBALS })
  for name, value in pairs(variables) do
    scope[name] = values.import(value, name, 0)
  end
  local output = Output.new(function(value)
    return values.kind(value) == "dict" and value.map[key] ~= nil
  end)
  self.body(scope, output)
  return output:finish()
end

return jinja
