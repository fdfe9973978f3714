-- A run's figures: metrics.jsonl, evaluations.jsonl and TensorBoard's events. A checkpoint holds
-- the lines so far, and a resumed run writes all three anew from them, so no step is there twice.
local core = require "npp.core"
local errors = require "npp.errors"
local events = require "npp.train.events"
local files = require "npp.files"
local json = require "npp.json"
local structure = require "npp.structure"
local tables = require "npp.tables"

---@class npp.Log
---@field private folder string
---@field private lines table<string, string[]> by kind
---@field private open_files table<string, file*> by path
---@field private events_path? string
local Log = { FILES = { train = "metrics.jsonl", eval = "evaluations.jsonl" } }
Log.__index = Log

local NOT_PLOTTED = { step = true, time = true }

---@param kind string
---@param line string
---@return string
local function event_of(kind, line)
  local figures, scalars = json.decode(line, Log.FILES[kind], { keep_nulls = true }), {}
  for _, name in ipairs(errors.names(figures)) do
    local value = figures[name] == json.null and 0 / 0 or figures[name]
    scalars[#scalars + 1] = not NOT_PLOTTED[name] and { kind .. "/" .. name, value } or nil
  end
  return events.scalars(figures.time, figures.step, scalars)
end

---@param line string
---@param path string
---@param number integer
local function check_line(line, path, number)
  local figures = json.decode(line, path, { line = number })
  local label = ("%s, line %d: figures"):format(path, number)
  structure.check(label, figures, { step = structure.COUNT, time = structure.COUNT })
  structure.check(label, figures, { ["*"] = "number" })
end

---@private
---@param folder string of this run alone
function Log:start_events(folder)
  files.make_directories(folder)
  local earlier, time = files.list(folder), os.time()
  for _, name in ipairs(earlier) do -- TensorBoard reads on only in a file that sorts last
    time = math.max(time, (tonumber(name:match "^events%.out%.tfevents%.(%d+)") or 0) + 1)
  end
  self.events_path = ("%s/events.out.tfevents.%d.npplua"):format(folder, time)
  for _, name in ipairs(earlier) do
    if name:find "^events%.out%.tfevents%.%d+%.npplua" then
      files.remove(folder .. "/" .. name)
    end
  end
  files.write(self.events_path, function(write)
    write(events.header(time))
    for kind, lines in pairs(self.lines) do
      for _, line in ipairs(lines) do
        write(event_of(kind, line))
      end
    end
  end)
end

---@param folder string
---@param settings { from?: string, events?: string } a checkpoint, and a folder for TensorBoard
---@return npp.Log
function Log.open(folder, settings)
  local self = setmetatable({ folder = folder, lines = {}, open_files = {} }, Log)
  for kind, name in pairs(Log.FILES) do
    local source = settings.from and settings.from .. "/" .. name
    local text = source and core.file_kind(source) and files.read(source, math.huge) or ""
    self.lines[kind] = {}
    for line in text:gmatch "[^\n]*\n" do
      table.insert(self.lines[kind], line)
      check_line(line, source --[[@as string]], #self.lines[kind])
    end
  end
  self:write_into(folder)
  if settings.events then
    self:start_events(settings.events)
  end
  return self
end

---@param folder string gets the lines so far
function Log:write_into(folder)
  for kind, name in pairs(Log.FILES) do
    if #self.lines[kind] > 0 then
      files.write(folder .. "/" .. name, table.concat(self.lines[kind]))
    else
      files.remove(folder .. "/" .. name)
    end
  end
end

---@private
---@param path string
---@param bytes string
function Log:append(path, bytes)
  local file = self.open_files[path] or errors.check(io.open(path, "ab"))
  self.open_files[path] = file
  local ok, problem = file:write(bytes)
  if ok then
    ok, problem = file:flush()
  end
  errors.check(ok, ("cannot write %s: %s"):format(path, problem))
end

---@param kind "train"|"eval"
---@param step integer
---@param figures table<string, number>
function Log:add(kind, step, figures)
  local entry = tables.merge(figures)
  entry.step, entry.time = step, os.time()
  local line = json.encode(entry) .. "\n"
  table.insert(self.lines[kind], line)
  self:append(self.folder .. "/" .. Log.FILES[kind], line)
  if self.events_path then
    self:append(self.events_path, event_of(kind, line))
  end
end

---@return table<string, integer> counts of the lines so far, for `rewind`
function Log:counts()
  local counts = {}
  for kind, lines in pairs(self.lines) do
    counts[kind] = #lines
  end
  return counts
end

---Drops the later lines, from the files too.
---@param counts table<string, integer>
function Log:rewind(counts)
  self:__close()
  self.open_files = {}
  for kind, lines in pairs(self.lines) do
    self.lines[kind] = table.move(lines, 1, counts[kind], 1, {})
  end
  self:write_into(self.folder)
  if self.events_path then
    self:start_events(self.events_path:match "^(.*)/")
  end
end

function Log:__close()
  for _, file in pairs(self.open_files) do
    file:close()
  end
end

return Log
