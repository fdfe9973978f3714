-- npp.data: from files, the Hub or Lua to records (records.lua), and from those to rows of tokens
-- (preparer.lua), which a data set keeps (dataset.lua).
local Dataset = require "npp.data.dataset"
local Preparer = require "npp.data.preparer"
local errors = require "npp.errors"
local options = require "npp.options"
local records = require "npp.data.records"

local data = {}

local ROW_OPTIONS = options.join(Preparer.OPTIONS, { packing = { "boolean", default = false } })
local LOAD_OPTIONS = options.join(records.FILE_OPTIONS, ROW_OPTIONS)
local FROM_OPTIONS = options.join(records.OPTIONS, ROW_OPTIONS)

---@param caller string
---@param source any
---@return string[]
local function read_names(caller, source)
  local names = {}
  for i, name in ipairs(type(source) == "table" and source[1] and source or { source or false }) do
    names[i] = options.value(caller .. ": the path", name or nil, options.PATH)
  end
  return names
end

---@param caller string
---@param name string
---@param settings table
---@param open fun(source: any, settings: npp.ReadSettings): npp.Records, ...
---@param source any
---@return npp.Dataset
local function prepare(caller, name, settings, open, source)
  if settings.packing and not settings.max_length then
    errors.raise("%s: packing needs the option 'max_length'", caller)
  end
  local preparer = Preparer.new(settings, caller)
  settings.known = preparer.known
  return Dataset.collect(name, preparer, function(add)
    for record, place, written in open(source, settings) do
      add(preparer:rows(record, assert(place), written))
    end
  end, settings.packing and settings.max_length or nil)
end

---Reads a file, a list of files, a folder, or a data set on the Hub.
---@param source string|string[]
---@param settings? table docs/data.md lists them
---@return npp.Dataset
function data.load(source, settings)
  local names = read_names("npp.data.load", source)
  settings = options.check("npp.data.load", settings, LOAD_OPTIONS)
  local name = names[1] .. (#names > 1 and (" and %d more"):format(#names - 1) or "")
  return prepare("npp.data.load", name, settings, records.read, names)
end

---The same from a list of records or strings, or from a function that gives one at each call.
---@param items (table|string)[]|fun(): table|string|nil
---@param settings? table
---@return npp.Dataset
function data.from(items, settings)
  options.value("npp.data.from: the rows", items, { "table|function", required = true })
  errors.check(getmetatable(items) ~= Dataset, "npp.data.from: this is a data set already")
  settings = options.check("npp.data.from", settings, FROM_OPTIONS)
  local name = type(items) == "table" and "the list" or "the iterator"
  return prepare("npp.data.from", name, settings, records.from, items)
end

---A file's records as they are, for `for record, place in npp.data.records(path) do`.
---@param source string|string[]
---@param settings? table
---@return npp.Records, nil, nil, table
function data.records(source, settings)
  local names = read_names("npp.data.records", source)
  settings = options.check("npp.data.records", settings, records.FILE_OPTIONS)
  settings.known = Preparer.new({}, "npp.data.records").known
  return records.read(names, settings)
end

return data
