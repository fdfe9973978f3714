-- A window on a text file, which knows its line.
local core = require "npp.core"
local errors = require "npp.errors"
local files = require "npp.files"

---@class npp.DataStream
---@field path string
---@field text string what is buffered
---@field at integer the first byte of it that has not been taken
---@field line integer the line of that byte
---@field has_ended? boolean whether the text holds all that is left of the file
---@field private input npp.Input
---@field private on_read fun(position: integer)
local Stream = { LARGEST_RECORD = 32 << 20 }
Stream.__index = Stream

---@param path string
---@param encoding string?
---@param on_read fun(position: integer) is told how many of the file's bytes have been read
---@return npp.DataStream
function Stream.open(path, encoding, on_read)
  local input, problem = core.open_input(path, encoding)
  errors.check(input, ("%s: %s"):format(path, problem))
  local self = { path = path, input = input, on_read = on_read, text = "", at = 1, line = 1 }
  return setmetatable(self, Stream)
end

---@param line integer
---@param format string
---@param ... any
function Stream:fail(line, format, ...)
  errors.raise("%s, line %d: %s", self.path, line, format:format(...))
end

---@param bytes integer of the record that starts at `at`, or of as much of it as has been read
function Stream:check_size(bytes)
  if bytes > Stream.LARGEST_RECORD then
    local text = "the record is larger than %d MiB; if it holds all the rows, give the option "
      .. "'field', or save them as JSON Lines"
    self:fail(self.line, text, Stream.LARGEST_RECORD >> 20)
  end
end

---At least doubles what is buffered and not taken, so that a long record is not scanned often.
---@return boolean grown false at the end of the file
function Stream:extend()
  local pieces, added = { self.text:sub(self.at) }, 0
  self:check_size(#pieces[1])
  while not self.has_ended and added <= math.min(#pieces[1], Stream.LARGEST_RECORD - #pieces[1]) do
    core.check_interrupt()
    local piece, position = self.input:read()
    if not piece then
      local text = table.concat(pieces)
      self:fail(self.line + core.count_newlines(text, 1, #text), "%s", position)
    end
    self.on_read(position --[[@as integer]])
    pieces[#pieces + 1], added, self.has_ended = piece, added + #piece, piece == ""
  end
  self.text, self.at = table.concat(pieces), 1
  return added > 0
end

---@param size integer
---@return string text that many bytes, or what there is, not yet taken
function Stream:peek(size)
  repeat
  until #self.text - self.at + 1 >= size or not self:extend()
  return self.text:sub(self.at, self.at + size - 1)
end

---@param after integer the first byte that is not taken
function Stream:advance(after)
  self.line, self.at = self.line + core.count_newlines(self.text, self.at, after - 1), after
end

---@return boolean found
function Stream:skip_mark()
  local start = self:peek(3)
  local found = files.without_mark(start) ~= start
  self.at = self.at + (found and 3 or 0)
  return found
end

---@return string? line without its end
function Stream:take_line()
  local stop
  repeat
    stop = self.text:find("\n", self.at, true)
  until stop or not self:extend()
  if not stop and self.at > #self.text then
    return nil
  end
  local line = self.text:sub(self.at, (stop or 0) - 1)
  self.line, self.at = self.line + 1, (stop or #self.text) + 1
  return line
end

---@return string text some, or "" at the end of the file
function Stream:take_some()
  self:peek(1)
  local text = self.text:sub(self.at)
  self:advance(#self.text + 1)
  return text
end

function Stream:__close()
  self.input:close()
end

return Stream
