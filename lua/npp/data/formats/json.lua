-- Records in JSON: an object on each line, or lists of them, laid out in any way. One is in memory
-- at a time.
local core = require "npp.core"
local errors = require "npp.errors"
local json = require "npp.json"

local reader = {}

---@param stream npp.DataStream
---@return string? character the next that is not a space, which is not taken
local function peek(stream)
  repeat
    local at = stream.text:find("[^ \t\n]", stream.at)
    stream:advance(at or #stream.text + 1)
    local character = at and stream.text:sub(at, at)
    -- Files that were joined have a byte order mark for each.
    if at and not (character == "\239" and stream:skip_mark()) then
      return character
    end
  until not at and not stream:extend()
end

---@param stream npp.DataStream
---@param what string
local function fail_expecting(stream, what)
  local found = peek(stream) and errors.show(stream:peek(30):match "[^\n]*")
  stream:fail(stream.line, "expected %s, not %s", what, found or "the end of the file")
end

---@param stream npp.DataStream
---@param character string
---@return boolean taken
local function take(stream, character)
  local found = peek(stream) == character
  stream.at = stream.at + (found and 1 or 0)
  return found
end

---A chat template prints tools as they were written, so nulls and the order of keys are kept.
---@param text string
---@return any value
---@return string? problem
---@return integer? line
local function decode(text)
  local ok, value, problem, line = pcall(core.json_decode, text, true, true)
  if ok then
    return value, problem, line
  end
  return nil, value
end

---@param stream npp.DataStream
---@return any
local function take_value(stream)
  local text, after
  while not text do
    if not peek(stream) then
      fail_expecting(stream, "a value")
    end
    text, after = core.cut_json(stream.text, stream.at, stream.has_ended)
    if not text then
      stream:extend()
    end
  end
  stream:check_size(#text)
  local value, problem, line = decode(text)
  if value == nil then
    local start = line and line > 1 and ", in the record that starts on line " .. stream.line or ""
    local hint = utf8.len(text) and "" or "; save it as UTF-8, or give the option 'encoding'"
    stream:fail(
      stream.line + math.max(line or 1, 1) - 1,
      "invalid JSON: %s%s%s",
      problem,
      start,
      hint
    )
  end
  stream:advance(after)
  return value
end

---@param stream npp.DataStream
---@param emit npp.EmitRecord
local function read_list(stream, emit)
  if not take(stream, "[") then
    fail_expecting(stream, "a list of rows")
  end
  local count = 0
  while not take(stream, "]") do
    count = count + 1
    local place = ("%s, line %d, item %d"):format(stream.path, stream.line, count)
    emit(take_value(stream), place)
    if not take(stream, ",") and peek(stream) ~= "]" then
      fail_expecting(stream, "',' or ']' after a row")
    end
  end
end

---@param stream npp.DataStream
---@param field string the key of the object at which the list of rows is
---@param emit npp.EmitRecord
local function read_field(stream, field, emit)
  local keys, line, found = {}, stream.line, false
  take(stream, "{")
  while not take(stream, "}") do
    if peek(stream) ~= '"' then
      fail_expecting(stream, "a key")
    end
    keys[#keys + 1] = take_value(stream)
    if not take(stream, ":") then
      fail_expecting(stream, "':'")
    elseif keys[#keys] == field then
      found = true
      read_list(stream, emit)
    elseif peek(stream) == "[" then -- perhaps another split, too large to hold
      read_list(stream, core.check_interrupt)
    else
      take_value(stream)
    end
    take(stream, ",")
  end
  if not found then
    stream:fail(line, "there is no field '%s'; %s", field, errors.suggest(field, keys))
  end
end

---@param value any
---@return boolean whether it is an object whose keys are the numbers of rows
local function is_indexed(value)
  return json.is_ordered(value) and (next(value) or ""):find "^%d+$" ~= nil
end

---What pandas writes by default, {column: {index: value}}, and its {index: {column: value}}.
---@param object table
---@param path string
---@param emit npp.EmitRecord
---@return boolean is_frame
local function read_frame(object, path, emit)
  local names, by_row = json.keys(object), is_indexed(object)
  for _, value in pairs(object) do
    if not (by_row and json.is_ordered(value) or is_indexed(value)) then
      return false
    end
  end
  for _, index in ipairs(by_row and names or json.keys(object[names[1]] or {})) do
    local record = by_row and object[index] or {}
    for _, name in ipairs(by_row and {} or names) do
      record[name] = object[name][index]
    end
    emit(record, ("%s, index %s"):format(path, index))
  end
  return true
end

---@param stream npp.DataStream
---@param settings npp.ReadSettings
---@param emit npp.EmitRecord
function reader.read(stream, settings, emit)
  local is_first, has_list = true, false
  for start in peek, stream do
    local place = ("%s, line %d"):format(stream.path, stream.line)
    if start == "[" and has_list then -- the items of each would pass for rows
      local problem = 'this is a second list; a row must be an object, as in {"messages": [...]}'
      stream:fail(stream.line, problem)
    elseif start == "[" then
      has_list = true
      read_list(stream, emit)
    elseif start ~= "{" then
      fail_expecting(stream, "JSON: an object on each line, or a list of them")
    elseif settings.field then
      read_field(stream, settings.field, emit)
    else
      local object = take_value(stream)
      if not (is_first and not peek(stream) and read_frame(object, stream.path, emit)) then
        emit(object, place)
      end
    end
    take(stream, ",")
    is_first = false
  end
end

---@param text string one value, as a cell holds it or a Parquet file gives it
---@return any value nil if it is not JSON
---@return string? problem
function reader.decode(text)
  local start = text:find "%S"
  if not start then
    return nil, "it is empty"
  end
  local value, after = core.cut_json(text, start, true)
  return decode(value .. text:sub(after))
end

return reader
