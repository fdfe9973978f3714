-- What may be written to a terminal. Checkpoints, data and servers supply text, never commands.
local core = require "npp.core"

local screen = {}

---@param descriptor integer 1 for stdout, 2 for stderr
---@return integer? columns nil unless it is a terminal that understands control codes
function screen.width(descriptor)
  return os.getenv "TERM" ~= "dumb" and core.terminal_width(descriptor) or nil
end

---@return boolean whether stdout may have colours
function screen.has_colour()
  return screen.width(1) ~= nil and (os.getenv "NO_COLOR" or "") == ""
end

---@param character string
---@return string
local function spelled(character)
  return ("\\x%02x"):format(character:byte(-1))
end

---@param text string
---@return string text with its control characters spelled out, but for tabs and line feeds
function screen.printable(text)
  return (text:gsub("[\0-\8\11-\31\127]", spelled):gsub("\xC2[\x80-\x9F]", spelled))
end

---`print` for a terminal: a script's colours pass, and no other control code.
---@param ... any
function screen.print(...)
  local texts = table.pack(...)
  for i = 1, texts.n do
    local parts, text, done = {}, tostring(texts[i]):gsub("\r\n", "\n"), 1
    for start, colour, after in text:gmatch "()(\27%[[%d;]*m)()" do
      parts[#parts + 1], done = screen.printable(text:sub(done, start - 1)) .. colour, after
    end
    texts[i] = table.concat(parts) .. screen.printable(text:sub(done))
  end
  io.stdout:write(table.concat(texts, "\t"), "\n")
end

return screen
