-- Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on.
local limits = require "npp.jinja.limits"
local text = require "npp.jinja.text"

local lexer = {}

---@class npp.jinja.Token
---@field type "data"|"name"|"literal"|"symbol"|"end" the brackets of a tag are symbols
---@field value any
---@field line integer

---@class npp.jinja.Lexer
---@field source string
---@field at integer the next byte
---@field line integer
---@field tokens npp.jinja.Token[]
local Lexer = {}
Lexer.__index = Lexer

local ESCAPES = { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v" }
ESCAPES["\n"], ESCAPES["\\"], ESCAPES["'"], ESCAPES['"'] = "", "\\", "'", '"'
local HEX_DIGITS = { x = 2, u = 4, U = 8 }
local BASES = { b = 2, o = 8, x = 16 }
local NESTING = { ["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1 }

---@param type string
---@param value any
---@param stop integer the byte after it
function Lexer:add(type, value, stop)
  table.insert(self.tokens, { type = type, value = value, line = self.line })
  self:move(stop)
end

---@param to integer
function Lexer:move(to)
  self.line = self.line + select(2, self.source:sub(self.at, to - 1):gsub("\n", ""))
  self.at = to
  limits.spend(0, self.line)
end

---@param source string
---@param at integer just after a backslash
---@return string character
---@return integer stop
local function read_escape(source, at)
  local letter, octal = source:sub(at, at), source:match("^[0-7][0-7]?[0-7]?", at)
  if octal then
    return utf8.char(tonumber(octal, 8)), at + #octal
  elseif HEX_DIGITS[letter] or letter == "N" then
    local digits = source:match("^" .. ("%x"):rep(HEX_DIGITS[letter] or 0), at + 1)
    local code = tonumber(digits or "", 16)
    if not code or code > 0x10ffff or code >= 0xd800 and code < 0xe000 then
      limits.fail("this \\%s escape is not supported", letter)
    end
    return utf8.char(code), at + 1 + #digits
  end
  return ESCAPES[letter] or ("\\" .. letter), at + 1
end

function Lexer:read_string()
  local source, parts, at = self.source, {}, self.at + 1
  local pattern = "[\\" .. source:sub(self.at, self.at) .. "]"
  while true do
    local stop = source:find(pattern, at) or limits.fail "a string has no closing quote"
    parts[#parts + 1] = source:sub(at, stop - 1)
    if source:sub(stop, stop) ~= "\\" then
      return self:add("literal", table.concat(parts), stop + 1)
    end
    parts[#parts + 1], at = read_escape(source, stop + 1)
  end
end

function Lexer:read_number()
  local source, at = self.source, self.at
  local letter, digits = source:match("^0([bBoOxX])([%x_]+)", at)
  local word = letter and "0" .. letter .. digits or source:match("^[%d_]+", at)
  if not letter and source:sub(at - 1, at - 1) ~= "." then -- x.0.1 is two subscripts
    word = word .. (source:match("^%.%d[%d_]*", at + #word) or "")
    word = word .. (source:match("^[eE][-+]?%d+", at + #word) or "")
  end
  local plain = (digits or word):gsub("_", "")
  local value = letter and #plain < 16 and tonumber(plain, BASES[letter:lower()])
    or not letter and tonumber(plain)
  if not value or math.type(value) == "float" and not plain:find "%D" then
    limits.fail("the number %s is malformed, or too large", word:sub(1, 40))
  end
  self:add("literal", value, at + #word)
end

---@param closer string
---@param at integer
---@return integer? stop after a tag's end that starts here, and the white space that it takes along
function Lexer:match_end(closer, at)
  local source = self.source
  local sign = source:match(closer == "}}" and "^%-?" or "^[-+]?", at)
  local stop = at + #sign + 2
  if source:sub(stop - 2, stop - 1) ~= closer then
    return nil
  elseif sign == "-" then
    return text.skip(source, stop)
  end
  return sign == "" and closer ~= "}}" and source:match("^\n()", stop) or stop
end

---@param closer string
function Lexer:read_tag(closer)
  local source, nesting = self.source, 0
  while true do
    self:move(text.skip(source, self.at))
    local at = self.at
    local stop = nesting <= 0 and self:match_end(closer, at)
    if stop then
      return self:add("symbol", closer, stop)
    elseif at > #source then
      limits.fail("the template ends before '%s'", closer)
    elseif source:find("^['\"]", at) then
      self:read_string()
    elseif source:find("^%d", at) then
      self:read_number()
    elseif source:find("^[A-Za-z_]", at) then
      local name = source:match("^[A-Za-z_%d]+", at)
      if #name > limits.NAME_BYTES then
        limits.fail("a name is longer than %d bytes", limits.NAME_BYTES)
      end
      self:add("name", name, at + #name)
    else
      local symbol = source:match("^[=!<>]=", at)
        or source:match("^%*%*?", at)
        or source:match("^//?", at)
        or source:match("^[-+%%~()%[%]{}<>=.:|,]", at)
        or limits.fail("unexpected character '%s'", source:match(utf8.charpattern, at))
      nesting = nesting + (NESTING[symbol] or 0)
      self:add("symbol", symbol, at + #symbol)
    end
  end
end

---Adds the text up to a tag, less the white space that the tag takes along.
---@param tag integer where the tag starts
function Lexer:read_data(tag)
  local source = self.source
  local data, kind, sign = source:sub(self.at, tag - 1), source:match("^{(.)([-+]?)", tag)
  if sign == "-" then
    data = text.strip(data, nil, "right")
  elseif sign == "" and kind ~= "{" then
    local line = data:match "^.*\n()" or (self.at == 1 or source:byte(self.at - 1) == 10) and 1
    data = line and text.skip(data, line) > #data and data:sub(1, line - 1) or data
  end
  if data ~= "" then
    self:add("data", data, tag)
  end
  self:move(tag)
end

---@param from integer the first byte of a raw block's text
function Lexer:read_raw(from)
  self:move(from)
  local tag, stop = self.source:match("(){%%[-+]?%s*endraw%s*()[-+]?%%}", from)
  self:read_data(tag or limits.fail "'raw' has no 'endraw'")
  self:move(self:match_end("%}", stop) --[[@as integer]])
end

---@param source string UTF-8
---@return npp.jinja.Token[]
function lexer.tokens(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local self = setmetatable({ source = source, at = 1, line = 1, tokens = {} }, Lexer)
  while self.at <= #source do
    local tag, kind, inside = source:match("(){([{%%#])[-+]?()", self.at)
    self:read_data(tag or #source + 1)
    local raw_sign, raw = source:match("^%s*raw%s*(%-?)%%}()", inside or #source + 1)
    if kind == "#" then
      local stop = source:find("[-+]?#}", inside) or limits.fail "a comment has no end"
      self:move(self:match_end("#}", stop) --[[@as integer]])
    elseif kind == "%" and raw then
      self:read_raw(raw_sign == "-" and text.skip(source, raw) or raw)
    elseif kind then
      self:add("symbol", "{" .. kind, inside)
      self:read_tag(kind == "{" and "}}" or "%}")
    end
  end
  self:add("end", "the end of the template", self.at)
  return self.tokens
end

return lexer
