-- What this process holds.
local core = require "npp.core"
local files = require "npp.files"

local usage = {}

-- The bytes of all devices, less their arenas, which are kept for the next run.
function usage.engine()
  local bytes = 0
  for _, device in ipairs(core.open_devices()) do
    bytes = bytes + device.bytes - device.arena_bytes
  end
  return bytes
end

function usage.descriptors()
  return #files.list "/proc/self/fd"
end

function usage.threads()
  return #files.list "/proc/self/task"
end

-- The heaps and stacks, without the pages of programs, which come in as they are first run.
function usage.resident()
  return tonumber(files.read("/proc/self/status"):match "RssAnon:%s*(%d+)") * 1024
end

function usage.is_sanitized()
  return files.read("/proc/self/maps"):find "lib[at]san" ~= nil
end

-- Twice, as what has a finalizer outlives one collection.
function usage.collect()
  collectgarbage()
  collectgarbage()
end

return usage
