-- Lists and dicts as Python and NumPy print them, which is how pandas and datasets write them to a
-- CSV: ['a', "it's"], [0 1 1] or {'text': array(['a'], dtype=object)}.
local json = require "npp.json"

local literals = {}

local WORDS = { True = "true", False = "false", None = "null" }
local ESCAPES = { n = "\n", r = "\r", t = "\t", ["\\"] = "\\", ["'"] = "'", ['"'] = '"' }
local HEX_DIGITS = { x = 2, u = 4, U = 8 }

---@param text string
---@param at integer of the opening quote
---@return string? value as JSON
---@return integer? after
local function read_string(text, at)
  local ending, pieces = "[\\" .. text:sub(at, at) .. "]", {}
  at = at + 1
  while true do
    local stop = text:find(ending, at)
    if not stop then
      return nil
    end
    pieces[#pieces + 1] = text:sub(at, stop - 1)
    if text:sub(stop, stop) ~= "\\" then
      return json.encode(table.concat(pieces)), stop + 1
    end
    local kind = text:sub(stop + 1, stop + 1)
    local count = HEX_DIGITS[kind] or 0
    local code = tonumber(text:match("^" .. ("%x"):rep(count), stop + 2) or "", 16)
    local piece = ESCAPES[kind] or code and code <= 0x10FFFF and utf8.char(code)
    if not piece then
      return nil
    end
    pieces[#pieces + 1], at = piece, stop + 2 + count
  end
end

---@param text string
---@param at integer
---@return string? token of JSON; "" for what it has no need of
---@return integer? after
local function read_token(text, at)
  local after = text:match("^[%s,]+()", at)
    or text:match("^array%(()", at)
    or text:match("^dtype=[^)]*()", at)
    or text:match("^%)()", at)
  if after then
    return "", after
  elseif text:find("^[][{}:]", at) then
    return text:sub(at, at), at + 1
  elseif text:find("^['\"]", at) then
    return read_string(text, at)
  end
  local word = text:match("^[%w.+-]+", at) or ""
  return WORDS[word] or tonumber(word) and word:gsub("%.$", ".0"):gsub("%.e", ".0e"), at + #word
end

---@param text string
---@return string? json nil if it is not of that form
function literals.to_json(text)
  local tokens, at, follows_value = {}, 1, false
  while at <= #text do
    local token, after = read_token(text, at)
    if not token then
      return nil
    elseif token ~= "" then
      tokens[#tokens + 1] = follows_value and not token:find "^[]}:]" and "," .. token or token
      follows_value = not token:find "^[[{:]"
    end
    at = after --[[@as integer]]
  end
  return table.concat(tokens)
end

return literals
