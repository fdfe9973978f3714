-- Breaks a text into lines where Python's textwrap does: at spaces, after the hyphens within a
-- word, and within a word that no line could hold.
local errors = require "npp.errors"

local LETTER = "[%a_\128-\255]"

---@param text string
---@return string text with tabs set to stops of 8, and other white space as spaces
local function flatten(text)
  return (
    text
      :gsub("[^\r\n]+", function(line)
        return (
          line:gsub("([^\t]*)\t", function(before)
            return before .. (" "):rep(8 - utf8.len(before) % 8)
          end)
        )
      end)
      :gsub("%s", " ")
  )
end

---@param word string
---@param at integer
---@return boolean whether a line may end after that byte
local function breaks_after(word, at)
  local before, after = word:sub(math.max(at - 3, 1), at), word:sub(at + 1, at + 80)
  if before:find "%-$" then
    local is_compound = before:find(LETTER .. "%-?" .. LETTER .. "%-$")
      and after:find("^" .. LETTER .. "%-?" .. LETTER)
    return (is_compound or before:find "[^-]%-%-+$" and at > 2 and after:find "^[%w_\128-\255]")
        and true
      or false
  end
  return before:find "[%w_!\"'&.,?\128-\255]$" ~= nil and after:find "^%-%-+[%w_\128-\255]" ~= nil
end

---@param text string
---@return string[] chunks runs of spaces, and the parts of words
local function split(text)
  local chunks = {}
  for spaces, word in text:gmatch "( *)([^ ]*)" do
    chunks[#chunks + 1] = spaces ~= "" and spaces or nil
    local start, has_hyphen = 1, word:find "%-"
    for at = 1, #word do
      if at == #word or has_hyphen and breaks_after(word, at) then
        chunks[#chunks + 1], start = word:sub(start, at), at + 1
      end
    end
  end
  return chunks
end

---@param text string
---@param width integer in characters
---@return string lines
return function(text, width)
  errors.check(utf8.len(text), "the header's text is not UTF-8")
  local chunks, lines, at = split(flatten(text)), {}, 1
  while chunks[at] do
    local line, room = {}, width
    at = at + (lines[1] and chunks[at]:find "^ " and 1 or 0)
    while chunks[at] and utf8.len(chunks[at]) <= room do
      line[#line + 1], room, at = chunks[at], room - utf8.len(chunks[at]), at + 1
    end
    if chunks[at] and utf8.len(chunks[at]) > width and room > 0 then
      local start = chunks[at]:sub(1, utf8.offset(chunks[at], room + 1) - 1)
      line[#line + 1] = start:match "^.*[^-].*%-" or start
      chunks[at] = chunks[at]:sub(#line[#line] + 1)
    end
    line[#line] = line[1] and not line[#line]:find "^ " and line[#line] or nil
    lines[#lines + 1] = line[1] and table.concat(line)
  end
  return table.concat(lines, "\n")
end
