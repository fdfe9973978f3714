-- Devices by name: "cpu:0", "cuda:1". Under a launcher those are each rank's own, and "cuda:1@3" is
-- one of rank 3's, which all ranks use together.
local core = require "npp.core"
local errors = require "npp.errors"
local ranks = require "npp.ranks"

local devices = {}

local assigned ---@type { own: string[], all: string[] }? under a launcher

---Notes which devices are this rank's, and which the whole job's.
---@param own string[]
---@param all string[]
function devices.assign(own, all)
  assigned = { own = own, all = all }
end

---This process's devices: every GPU; with none, a CPU device for each NUMA node. Opens nothing.
---@return string[]
function devices.default()
  if assigned then
    return { table.unpack(assigned.own) }
  end
  local kind = core.device_count "cuda" > 0 and "cuda" or "cpu"
  local names = {}
  for i = 1, math.max(core.device_count(kind), 1) do
    names[i] = ("%s:%d"):format(kind, i - 1)
  end
  return names
end

---Those of all ranks.
---@return string[]
function devices.all()
  return assigned and { table.unpack(assigned.all) } or devices.default()
end

---@param name string
---@return integer? rank that owns it, if it is a device that the ranks use together
function devices.owner(name)
  local digits = name:match "@(%d+)$"
  return digits and tonumber(digits) --[[@as integer?]]
end

---@param name string
---@return boolean whether it is another rank's
function devices.is_remote(name)
  return (devices.owner(name) or ranks.rank) ~= ranks.rank
end

---@param name string
---@return string name by which other ranks know it
function devices.shared(name)
  return devices.owner(name) and name or ("%s@%d"):format(name, ranks.rank)
end

---@param name string
---@return string "cpu" or "cuda"
function devices.kind(name)
  return name:match "^[^:]*"
end

---The full name of a device. A bare number is a GPU, as in accelerate; with none, a CPU device.
---@param device any
---@param among? string[] the devices whose kind a bare number has
---@return string
function devices.name(device, among)
  local index = type(device) ~= "table" and tostring(device):match "^(%d+)%.?0?$"
  if index and among and devices.owner(among[1]) then -- it counts the devices of all ranks
    local all = devices.all()
    local absent = ("there is no device %s: the ranks have %d in all"):format(index, #all)
    return errors.check(all[tonumber(index) + 1], absent)
  elseif index then
    return devices.kind((among or devices.default())[1]) .. ":" .. index
  elseif device == "cpu" or device == "cuda" then
    return device .. ":0"
  end
  local own = type(device) == "string" and device:gsub("@%d+$", "") or ""
  if not (own:find "^cpu:%d+$" or own:find "^cuda:%d+$") then
    errors.raise('%s is not a device; name one as in "cpu:0" or "cuda:1"', errors.show(device))
  end
  return device
end

---Checks a user's list of devices; nil stands for the default ones.
---@param given table?
---@return string[]
function devices.list(given)
  local names, seen = {}, {}
  for i, device in ipairs(given or devices.all()) do
    names[i] = devices.name(device)
    if seen[names[i]] then
      errors.raise("'devices' names %s twice", names[i])
    end
    seen[names[i]] = true
  end
  errors.check(#names > 0, "'devices' must be a list of at least one device")
  return names
end

---What dtype = "auto" means: the fastest type that all the devices have. Any GPUs decide alone.
---@param names string[]
---@return string
function devices.compute_type(names)
  local found = { cpu = {}, cuda = {} }
  for _, name in ipairs(names) do
    found[devices.kind(name)][core.device(name).compute] = true
  end
  local types = next(found.cuda) and found.cuda or found.cpu
  return types.f16 and "f16" or types.f32 and "f32" or "bf16"
end

local UNITS = { [""] = 1, kb = 1e3, mb = 1e6, gb = 1e9, kib = 2 ^ 10, mib = 2 ^ 20, gib = 2 ^ 30 }

---Reads `max_memory` as accelerate writes it: { [0] = "10GiB", cpu = "30GB" }, or bytes.
---@param max_memory table
---@param among string[]
---@return table<string, integer> bytes by device, and under "cpu" for all CPU devices together
function devices.limits(max_memory, among)
  local limits = {}
  for device, size in pairs(max_memory) do
    local number, unit = tostring(size):match "^%s*([%d.e+]+)%s*(%a*)%s*$"
    local factor = unit and UNITS[unit:lower()]
    if not factor or not tonumber(number) or tonumber(number) * factor > 2 ^ 62 then
      errors.raise('max_memory: %s is not a size like "10GiB" or "500MB"', errors.show(size))
    end
    local in_bits = unit:find "^%ab$"
    limits[device == "cpu" and device or devices.name(device, among)] =
      math.floor(tonumber(number) * factor / (in_bits and 8 or 1))
  end
  return limits
end

---@class npp.MemoryUse
---@field device string
---@field bytes integer held now by tensors and the arena
---@field peak_bytes integer

---The engine's memory on each device that has been used, and what is offloaded to "cpu" or "disk".
---@return npp.MemoryUse[]
function devices.memory()
  local uses = {}
  for i, device in ipairs(core.open_devices()) do
    uses[i] = { device = device.device, bytes = device.bytes, peak_bytes = device.peak_bytes }
  end
  for _, storage in ipairs { "cpu", "disk" } do
    local bytes, peak = core.offloaded_bytes(storage == "disk")
    uses[#uses + 1] = peak > 0 and { device = storage, bytes = bytes, peak_bytes = peak } or nil
  end
  table.sort(uses, function(a, b)
    return a.device < b.device
  end)
  return uses
end

return devices
