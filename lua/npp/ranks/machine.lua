-- The start of a job: the ranks on one machine divide its cores, memory and GPUs, and then each
-- tells the others what it has.
local core = require "npp.core"
local devices = require "npp.devices"
local ranks = require "npp.ranks"

local machine = {}

---@param path string
---@param pattern string
---@return string?
local function read_field(path, pattern)
  local file <close> = io.open(path)
  return file and file:read("a"):match(pattern)
end

---This rank's place among those on its machine that have the same value.
---@param all table[] what each rank has said
---@param field string
---@return integer index from 0
---@return integer count
local function place_among(all, field)
  local own, index, count = all[ranks.rank + 1], 0, 0
  for i, other in ipairs(all) do
    if other.machine == own.machine and other[field] == own[field] then
      index, count = index + (i <= ranks.rank and 1 or 0), count + 1
    end
  end
  return index, count
end

---Deals out devices that several ranks see. With too few, neighbours share one.
---@param visible string[]
---@param index integer
---@param count integer
---@return string[]
local function deal(visible, index, count)
  local first = #visible * index // count + 1
  return table.move(visible, first, math.max(#visible * (index + 1) // count, first), 1, {})
end

---Limits each device to this rank's share of its memory.
---@param all table[] for each rank, its machine and its `devices`
local function divide_memory(all)
  local users, capacities = {}, {}
  for _, other in ipairs(all) do
    for _, device in ipairs(other.devices) do
      local key = other.machine .. device.address -- all CPU devices have the address ""
      users[key] = (users[key] or 0) + 1
      capacities[key] = math.min(capacities[key] or device.capacity, device.capacity)
    end
  end
  for i, other in ipairs(all) do
    for _, device in ipairs(other.devices) do
      local key = other.machine .. device.address
      device.capacity = capacities[key] // users[key]
      local architecture = device.kind == "cuda" and device.description:match "sm_(%d+)$" or 0
      if i == ranks.rank + 1 then
        core.limit_capacity(device.device, device.capacity)
      else
        local index = tonumber(device.device:match "%d+") --[[@as integer]]
        core.introduce_device(i - 1, index, tonumber(architecture) --[[@as integer]], device)
      end
    end
  end
end

local function join()
  local id = read_field("/proc/sys/kernel/random/boot_id", ".+") or tostring(ranks.rank)
  local all = ranks.meet("the start of the job", {
    machine = id,
    cores = read_field("/proc/self/status", "Cpus_allowed_list:%s*(%S+)"),
    gpus = os.getenv "CUDA_VISIBLE_DEVICES",
  })
  ranks.agree("the start of the job", { ["npplua's version"] = core.version })
  core.divide_cores(place_among(all, "cores"))

  local own, opened = devices.default(), { core.device "cpu:0" }
  if devices.kind(own[1]) == "cuda" then
    own = deal(own, place_among(all, "gpus"))
    for i, name in ipairs(own) do
      opened[i + 1] = core.device(name)
    end
  end
  all = ranks.meet("the start of the job", { machine = id, names = own, devices = opened })
  divide_memory(all)
  local every = {}
  for i, other in ipairs(all) do
    for _, name in ipairs(other.names) do
      every[#every + 1] = ("%s@%d"):format(name, i - 1)
    end
  end
  devices.assign(own, every)
end

---Does nothing outside a launcher.
function machine.join()
  if ranks.count == 1 then
    return
  end
  ranks.together("the start of the job", join)
  local exit = os.exit
  ---@diagnostic disable-next-line: duplicate-set-field
  os.exit = function(status, close) -- luacheck: ignore 122
    local succeeded = status == nil or status == true or status == 0
    ranks.leave(not succeeded and ("it has exited with status %s"):format(status) or nil, true)
    exit(status, close)
  end
end

return machine
