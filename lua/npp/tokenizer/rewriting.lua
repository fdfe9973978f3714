-- A text in which parts are replaced, and which knows where each of its bytes came from.

---@class npp.Rewriting
---@field text string
---@field private firsts? integer[] for each byte, the first of the original that it stands for
---@field private lasts? integer[]
local Rewriting = {}
Rewriting.__index = Rewriting

---@param text string
---@param offsets boolean whether to keep track
---@return npp.Rewriting
function Rewriting.new(text, offsets)
  local places = offsets and {} or nil
  for i = 1, places and #text or 0 do
    places[i] = i
  end
  return setmetatable({ text = text, firsts = places, lasts = places }, Rewriting)
end

---@param pattern string of Lua, without captures
---@param replacement fun(found: string): string
function Rewriting:replace(pattern, replacement)
  if not self.firsts or not self.text:find(pattern) then
    self.text = self.text:gsub(pattern, replacement)
    return
  end
  local firsts, lasts, from = {}, {}, 1
  local function copy(last)
    table.move(self.firsts, from, last, #firsts + 1, firsts)
    table.move(self.lasts, from, last, #lasts + 1, lasts)
  end
  local text = self.text:gsub("()(" .. pattern .. ")()", function(first, found, after)
    local new = replacement(found)
    copy(first - 1)
    for i = #firsts + 1, #firsts + #new do
      firsts[i], lasts[i] = self.firsts[first], self.lasts[after - 1]
    end
    from = after
    return new
  end)
  copy(#self.text)
  self.text, self.firsts, self.lasts = text, firsts, lasts
end

---@param old string as it is written
---@param new string
function Rewriting:replace_text(old, new)
  if self.text:find(old, 1, true) then
    self:replace(old:gsub("%p", "%%%0"), function()
      return new
    end)
  end
end

---Moves tokens' offsets from this text to the original.
---@param tokens npp.Tokens
---@return npp.Tokens
function Rewriting:locate(tokens)
  for i = 1, self.firsts and #tokens.ids or 0 do
    tokens.starts[i], tokens.stops[i] = self.firsts[tokens.starts[i]], self.lasts[tokens.stops[i]]
  end
  return tokens
end

return Rewriting
