-- Decoding a token at a time. A token's text depends on the one before it, and a character may
-- span several tokens, so each step decodes a short window and hands out what is new in it.
local methods = require "npp.methods"
local options = require "npp.options"

local ID = { "integer", required = true }
local REPLACEMENT = "\u{FFFD}"

---@class npp.TokenStream
---@field private decode fun(ids: integer[]): string
---@field private window integer[] ids whose text is out already, and then those that wait
---@field private shown integer how many are of the first kind
---@field private prefix string the text of those, decoded alone
local Stream = { __name = "npp.TokenStream" }
Stream.__index = Stream

---@param decode fun(ids: integer[]): string
---@param prompt integer[]
---@return npp.TokenStream
function Stream.new(decode, prompt)
  local window = table.move(prompt, 1, #prompt, 1, {})
  local stream = { decode = decode, window = window, shown = #window, prefix = decode(window) }
  return setmetatable(stream, Stream)
end

---@private
---@param is_last boolean
---@return string
function Stream:advance(is_last)
  local text = self.decode(self.window)
  if text == self.prefix or not is_last and text:sub(-#REPLACEMENT) == REPLACEMENT then
    return ""
  end
  local waiting = table.move(self.window, self.shown + 1, #self.window, 1, {})
  local alone = self.decode(waiting)
  -- With byte fallback, a stray byte turns the whole run of bytes before it into U+FFFD.
  local fresh = text:sub(1, #self.prefix) == self.prefix and text:sub(#self.prefix + 1) or alone
  self.window, self.shown, self.prefix = waiting, #waiting, alone
  return fresh
end

---@param id integer
---@return string text what the token adds; empty while a character is incomplete
function Stream:push(id)
  self.decode { options.value("stream:push: the id", id, ID) } -- keeps a wrong id out
  self.window[#self.window + 1] = id
  return self:advance(false)
end

---@return string text what was held back, with U+FFFD for an incomplete character
function Stream:finish()
  return self:advance(true)
end

methods.guard(Stream, "stream")

return Stream
