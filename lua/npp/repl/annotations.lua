-- Reads the LuaCATS annotations that editors read, from the sources that are in the program or, for
-- a user's function, from its file.
local annotations = {}

---A parameter, a result or a field.
---@class npp.Annotated
---@field name string
---@field type string
---@field text string
---@field is_optional? boolean

---@class npp.FunctionNotes
---@field text string
---@field parameters npp.Annotated[]
---@field results npp.Annotated[]
---@field is_private? boolean

---@class npp.ClassNotes
---@field name string
---@field text string
---@field parents string[]
---@field fields npp.Annotated[] the public ones

---A type has spaces only inside brackets, and among a function's results.
---@param text string that starts with a type
---@return string type
---@return string rest
local function split_type(text)
  local at = 1
  while at <= #text do
    local group = text:match("^%b()", at)
      or text:match("^%b{}", at)
      or text:match("^%b<>", at)
      or text:match('^%b""', at)
      or text:match("^[:,] ", at)
    if not group and text:find("^%s", at) then
      break
    end
    at = at + (group and #group or 1)
  end
  return text:sub(1, at - 1), text:match("^%s*#?%s*(.*)", math.min(at, #text + 1))
end

---@param text string as in "name? type words"
---@return npp.Annotated
local function named(text)
  local name, mark, rest = text:match "^([^%s?]+)(%??)%s*(.*)"
  local kind, words = split_type(rest)
  return { name = name, type = kind, text = words, is_optional = mark == "?" }
end

---@param lines string[] of a comment, without their dashes
---@return string prose
---@return string[][] tags each { name, text }, with its continuation lines
local function parse(lines)
  local prose, tags = {}, {}
  for _, line in ipairs(lines) do
    local name, text = line:match "^@(%a+)%s*(.*)"
    if name then
      tags[#tags + 1] = { name, text }
    elseif tags[1] and line:find "^[%s|]" then
      tags[#tags][2] = tags[#tags][2] .. " " .. line:match "^%s*(.*)"
    else
      prose[#prose + 1] = line
    end
  end
  return table.concat(prose, " "), tags
end

---@param source string a chunk name
---@return string?
local function text_of(source)
  local embedded = require("npp.sources")[source]
  local file <close> = not embedded and source:find "^@" and io.open(source:sub(2)) or nil
  return embedded or file and file:read "a"
end

---@param source string a chunk name
---@param number integer?
---@return string[] lines of the comment that ends just above that line
local function comment_above(source, number)
  local lines, count = {}, 0
  for line in (text_of(source) or ""):gmatch "([^\n]*)\n?" do
    count = count + 1
    if count == number then
      return lines
    end
    local comment = line:match "^%s*%-%-%-(.-)\r?$"
    lines = comment and lines or {}
    lines[#lines + 1] = comment
  end
  return {}
end

---Guards such as those of npp.methods hold the function that they stand for as `method`.
---@param fn function
---@return function
local function unwrapped(fn)
  for i = 1, debug.getinfo(fn, "S").source:find "^@npp/" and debug.getinfo(fn, "u").nups or 0 do
    local name, value = debug.getupvalue(fn, i)
    if name == "method" and type(value) == "function" then
      return unwrapped(value)
    end
  end
  return fn
end

---@param fn function
---@return string[]
function annotations.parameter_names(fn)
  fn = unwrapped(fn)
  local names, about = {}, debug.getinfo(fn, "u")
  for i = 1, about.nparams do
    names[i] = debug.getlocal(fn, i)
  end
  names[#names + 1] = about.isvararg and "..." or nil
  return names
end

---Where a function that another has made gets its name, as in `schedules.gpipe = from_clock(...)`.
---@param fn function
---@param source string
---@return integer? line
local function line_of_name(fn, source)
  local module = package.loaded[source:gsub("^@", ""):gsub("%.lua$", ""):gsub("/", ".")]
  local text = text_of(source) or ""
  for name, value in next, type(module) == "table" and module or {} do
    local at = value == fn and text:find('\n%a+[.[]"?' .. name:gsub("%W", "%%%0") .. '"?]? = ')
    if at then
      return select(2, text:sub(1, at):gsub("\n", "")) + 1
    end
  end
end

---@param fn function
---@return npp.FunctionNotes
function annotations.of_function(fn)
  local about = debug.getinfo(unwrapped(fn), "S")
  local prose, tags =
    parse(comment_above(about.source, line_of_name(fn, about.source) or about.linedefined))
  local notes, declared = { text = prose, parameters = {}, results = {} }, {}
  for _, tag in ipairs(tags) do
    if tag[1] == "param" and tag[2] ~= "" then
      local parameter = named(tag[2])
      declared[parameter.name] = parameter
    elseif tag[1] == "return" then
      local kind, words = split_type(tag[2])
      table.insert(notes.results, { name = words:match "^%S*", type = kind, text = words })
    end
    notes.is_private = notes.is_private or tag[1] == "private" or tag[1] == "package"
  end
  for i, name in ipairs(annotations.parameter_names(fn)) do
    notes.parameters[i] = declared[name] or { name = name, type = "", text = "" }
  end
  return notes
end

local classes ---@type table<string, npp.ClassNotes>?
local aliases = {} ---@type table<string, string> those that stand for some strings

---A class may be declared in several places, each with some of its fields.
---@param found table<string, npp.ClassNotes>
---@param lines string[] a comment
local function add_class(found, lines)
  local prose, tags = parse(lines)
  local class
  for _, tag in ipairs(tags) do
    if tag[1] == "class" then
      local name, parents = tag[2]:match "^([%w_.]*):?(.*)"
      class = found[name] or { name = name, text = "", parents = {}, fields = {} }
      found[name], class.text = class, class.text == "" and prose or class.text
      for parent in parents:gmatch "[%w_.]+" do
        table.insert(class.parents, parent)
      end
    elseif tag[1] == "alias" and tag[2]:find '^%S+[%a |]*"' then
      local name, kind = tag[2]:match "^(%S+)[ |]*(.*)"
      aliases[name] = kind:gsub(" ", "")
    elseif class and tag[1] == "field" and not tag[2]:find "^%[" then
      local first = tag[2]:match "^%S*"
      class.fields[#class.fields + 1] = first ~= "private" and first ~= "package" and named(tag[2])
        or nil
    end
  end
end

---@param name string
---@return npp.ClassNotes?
function annotations.class(name)
  if not classes then
    local found = {}
    for _, text in pairs(require "npp.sources") do
      local lines = {}
      for line in (text:find("---@class", 1, true) and text .. "\n" or ""):gmatch "([^\n]*)\n" do
        local comment = line:match "^%-%-%-(.*)"
        lines[#lines + 1] = comment
        if not comment and lines[1] then
          add_class(found, lines)
          lines = {}
        end
      end
    end
    classes = found
  end
  return classes[name]
end

---@param kind string
---@return string kind with the strings that its aliases stand for
function annotations.spelled_out(kind)
  annotations.class ""
  return (kind:gsub("[%w_.]+", aliases))
end

---@param class npp.ClassNotes
---@param fields npp.Annotated[] gets its own and its parents'
---@param seen table<string, true>
local function gather(class, fields, seen)
  for _, field in ipairs(class.fields) do
    fields[#fields + 1], seen[field.name] = not seen[field.name] and field or nil, true
  end
  for _, name in ipairs(class.parents) do
    local parent = annotations.class(name)
    if parent then
      gather(parent, fields, seen)
    end
  end
end

---The fields of a type that is a class, or is written out as in "{ name?: string }".
---@param kind string
---@return npp.Annotated[] fields none for any other type
function annotations.fields(kind)
  local fields, class = {}, annotations.class(kind:match "^([%w_.]+)%??$" or "")
  if class then
    gather(class, fields, {})
  end
  for name, mark, own in (kind:match "^{(.*)}%??$" or ""):gmatch "([%w_]+)(%??): ([^,]*[^, ])" do
    table.insert(fields, { name = name, type = own, text = "", is_optional = mark == "?" })
  end
  return fields
end

---@param parameter npp.Annotated
---@return npp.Annotated[] options none unless it is a table of options
function annotations.options_of(parameter)
  local is_options = parameter.type:find "Options%??$"
    or parameter.type:find "Settings%??$"
    or parameter.type:find "^{"
  return is_options and annotations.fields(parameter.type) or {}
end

---@param value any
---@return npp.ClassNotes? class the one that is declared above the value's metatable
function annotations.class_of(value)
  local meta = type(value) == "table" and getmetatable(value)
  local noun = type(meta) == "table" and rawget(meta, "__name")
  for _, text in pairs(type(noun) == "string" and require "npp.sources" or {}) do
    local at = text:find(('__name = "%s"'):format(noun), 1, true)
    local name = at and text:sub(1, at):match ".*\n%-%-%-@class ([%w_.]+)"
    if name then
      return annotations.class(name)
    end
  end
  local kind = type(meta) == "table" and rawget(value, "unit") and rawget(meta, "kind") -- a layer's
  if type(kind) == "string" then
    return annotations.class("npp." .. kind:gsub("^%l", string.upper))
      or annotations.class "npp.Module"
  end
end

---Whether a function of a class is for its instances' users.
---@param fn any
---@param class table
---@return boolean
function annotations.is_method(fn, class)
  local first = type(fn) == "function" and annotations.parameter_names(fn)[1]
  local takes_instance = first and (first == "self" or first == rawget(class, "__name"))
  return takes_instance and not annotations.of_function(fn).is_private or false
end

return annotations
