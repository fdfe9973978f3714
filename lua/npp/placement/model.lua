-- The methods of a model that say where it is, and move it.
local core = require "npp.core"
local devices = require "npp.devices"
local options = require "npp.options"
local placement = require "npp.placement"
local scope = require "npp.scope"

---@class npp.Placed
---@field devices string[] what a policy chooses from
---@field max_memory table<string, integer>
---@field device_map npp.DeviceMap a change to it is applied before the next run
---@field policy? string the policy that placed it, if that was one of ours
---@field applied_map npp.DeviceMap
local Placed = {}

---@return string[] devices those in use, in the order of the first unit on each
---@param self npp.Model
function Placed.used_devices(self)
  local used, seen = {}, {}
  for _, unit in ipairs(self.net.units) do
    used[#used + 1] = not seen[unit.device] and unit.device or nil
    seen[unit.device] = true
  end
  return used
end

---@param device string
---@return integer bytes that its weights, gradients and optimizer state hold there now
---@param self npp.Model
function Placed.resident_bytes(self, device)
  local bytes = 0
  for _, parameter in ipairs(self:parameters()) do
    local tensor = parameter.tensor
    if parameter.loaded and tensor.device == device then
      bytes = bytes + tensor:size() + (tensor.grad and tensor.grad:size() or 0)
      for follower in pairs(tensor.followers or {}) do
        bytes = bytes + (follower.handle and follower:size() or 0)
      end
    end
  end
  return bytes
end

---@param model npp.Model
---@param targets string[] the device of each unit
local function move_units(model, targets)
  model.version = model.version + 1
  core.release_arenas()
  for i, unit in ipairs(model.net.units) do
    unit.device = targets[i]
    for _, parameter in ipairs(unit.parameters) do
      parameter:place(unit.device)
    end
  end
end

---@param device_map npp.DeviceMap
---@param self npp.Model
function Placed.apply_map(self, device_map)
  local before, after = {}, {}
  for i, unit in ipairs(self.net.units) do
    before[i] = unit.device
    after[i] = device_map[unit.name] or after[i - 1] -- a unit with no weights stays with the last
    core.device(after[i]) -- an absent device fails here, before anything has moved
  end
  if table.concat(before) ~= table.concat(after) then
    local _ <close> = scope.on_exit(function(problem)
      if problem and before[1] then -- a device was full, say
        move_units(self, before)
      end
    end)
    move_units(self, after)
  end
  self.device_map, self.applied_map = device_map, {}
  for name, device in pairs(device_map) do
    self.applied_map[name] = device
  end
end

---Applies `device_map`, if a script has changed or replaced it.
---@param self npp.Model
function Placed.follow_map(self)
  local given, applied = self.device_map, self.applied_map
  local same = type(given) == "table"
  for _, map in ipairs(same and { given, applied } or {}) do
    for name in pairs(map) do
      same = same and given[name] == applied[name]
    end
  end
  if not same then
    self:place(given)
  end
end

---Places the model, or moves it: weights, adapters, gradients and optimizer state alike.
---@param device_map string|table|npp.Policy as for npp.load
---@param settings? { devices?: string[] } what a policy chooses from; default: as before
---@param self npp.Model
function Placed.place(self, device_map, settings)
  self:check_open()
  options.value("model:place: the map", device_map, { "string|table|function", required = true })
  settings = options.check("model:place", settings, { devices = { "table" } })
  local among = settings.devices and devices.list(settings.devices) or self.devices
  self:apply_map(placement.choose(self, device_map, among))
  self.devices = among
  self.policy = placement.policies[device_map] and device_map --[[@as string]] or nil
end

---Lets "auto" choose again, now that it can know the adapter and the length of a typical row.
---@param length integer
---@param self npp.Model
function Placed.rebalance(self, length)
  if self.policy then
    self:apply_map(placement.choose(self, self.policy, self.devices, length))
  end
end

---Predicts each device's peak memory in training, without reading a weight.
---@param settings table `batch_size`, `max_length`, and the options of npp.pipeline
---@return npp.Plan
---@param self npp.Model
function Placed.plan(self, settings)
  return require("npp.pipeline").plan_shape(self, settings) -- it needs this module in turn
end

return Placed
