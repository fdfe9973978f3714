-- Writes actions and their ops in the JSON Trace Event Format, with a track for each device.
local core = require "npp.core"
local files = require "npp.files"
local json = require "npp.json"

local perfetto = {}

---Both ends are rounded to whole nanoseconds first: slices of one track must nest exactly.
---@param timed { start: number, stop: number }
---@return string fields in microseconds
local function times(timed)
  local start, stop = math.floor(timed.start * 1e9), math.floor(timed.stop * 1e9)
  return ('"ts":%.3f,"dur":%.3f'):format(start / 1000, math.max(stop - start, 0) / 1000)
end

local SLICE = ',\n{"ph":"X","pid":1,"tid":%d,%s,"cat":"%s","name":%s,"args":%s}'
local TRACK = ',\n{"ph":"M","pid":1,"tid":%d,"name":"thread_name","args":{"name":%s}}'

---@param path string
---@param actions npp.TracedAction[]
function perfetto.write(path, actions)
  files.write(path, function(write)
    local tracks, count = {}, 1 -- the track with the process's own number would be its main thread
    write '{"displayTimeUnit":"ms","traceEvents":[\n'
    write '{"ph":"M","pid":1,"name":"process_name","args":{"name":"npplua"}}'
    for _, action in ipairs(actions) do
      core.check_interrupt()
      if not tracks[action.device] then
        count = count + 1
        tracks[action.device] = count
        write(TRACK:format(count, json.encode(action.device)))
      end
      local track = tracks[action.device]
      local name = json.encode(("%s %d"):format(action.phase, action.micro_batch))
      local about = { stage = action.stage, micro_batch = action.micro_batch, job = action.job }
      write(SLICE:format(track, times(action), "action", name, json.encode(about)))
      for _, op in ipairs(action.ops or {}) do
        local details = json.encode { shape = op.shape, line = op.line, flops = op.flops or 0 }
        write(SLICE:format(track, times(op), "op", json.encode(op.op), details))
      end
    end
    write "\n]}\n"
  end)
end

return perfetto
