-- A compiled graph: it runs any number of micro-batches, of any size up to its capacity.
local core = require "npp.core"
local schedules = require "npp.schedules"

---@class npp.Program
---@field devices string[] of each stage
---@field trainable npp.Tensor[]
---@field private handle npp.core.Program
---@field private differentiated boolean
---@field private extents table<string, integer>
---@field private inputs table<string, { value: npp.Tensor, feeder: npp.Feeder }>
local Program = {}
Program.__index = Program

---@param handle npp.core.Program
---@param graph npp.Graph
---@return npp.Program
function Program.new(handle, graph)
  local inputs = {}
  for name, input in pairs(graph.inputs) do -- the graph may get more of them
    inputs[name] = input
  end
  return setmetatable({
    handle = handle,
    devices = graph.devices,
    trainable = graph.trainable,
    differentiated = graph.differentiated,
    extents = graph.extents,
    inputs = inputs,
  }, Program)
end

function Program:close()
  self.handle:close()
end
Program.__close = Program.close

---@private
---@param schedule npp.Schedule?
---@param count integer
---@return npp.Action[]
function Program:actions(schedule, count)
  local shape = { devices = self.devices, micro_batches = count, backward = self.differentiated }
  return schedules.actions(schedule or schedules.gpipe, shape)
end

---The arena that a run needs on each device, in bytes. Checks the schedule, and allocates nothing.
---@param count integer micro-batches
---@param schedule? npp.Schedule
---@return table<string, integer>
function Program:arenas(count, schedule)
  return self.handle:arenas(self:actions(schedule, count), count)
end

---A segment is one stage's forward part, or its backward part. They count in the order in which a
---micro-batch meets them.
---@return npp.core.Segment[]
---@return npp.core.Pool[] pools what each micro-batch holds from one segment to another
function Program:profile()
  return self.handle:profile()
end

---@class npp.TimedAction
---@field phase "forward"|"backward"
---@field stage integer
---@field micro_batch integer
---@field device string
---@field start number seconds since the run began
---@field stop number

---Runs it, and waits. Each micro-batch is a table that holds the size of every extent, and whatever
---the inputs' feeders read.
---@param micro_batches? table[] default: one, empty
---@param settings? { schedule?: npp.Schedule, atomic?: boolean } Ctrl-C waits for an atomic run
---@return string[][] outputs the bytes of each output, by micro-batch
---@return npp.TimedAction[] timeline
function Program:run(micro_batches, settings)
  settings = settings or {}
  local feeds = {}
  for m, micro_batch in ipairs(micro_batches or { {} }) do
    feeds[m] = {}
    for name in pairs(self.extents) do
      feeds[m][name] = micro_batch[name]
    end
    for name, input in pairs(self.inputs) do
      feeds[m][name] = core.pack(input.value.dtype, input.feeder(micro_batch))
    end
  end
  local actions = self:actions(settings.schedule, #feeds)
  local outputs, times = self.handle:run(actions, feeds, not settings.atomic)
  local timeline = {}
  for i, action in ipairs(actions) do
    timeline[i] = {
      phase = action[1],
      stage = action[2],
      micro_batch = action[3],
      device = self.devices[action[2]],
      start = times[2 * i - 1],
      stop = times[2 * i],
    }
  end
  return outputs, timeline
end

---Adds up each output, a single f32, over the micro-batches of a run.
---@param outputs string[][]
---@return number[]
function Program.totals(outputs)
  local totals = {}
  for _, micro_batch in ipairs(outputs) do
    for i, bytes in ipairs(micro_batch) do
      totals[i] = (totals[i] or 0) + string.unpack("f", bytes)
    end
  end
  return totals
end

return Program
