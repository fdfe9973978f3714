-- Memory for dequantized weights on GPUs. The engine keeps them in whatever part of an arena a run
-- leaves over, so a plan that fits enlarges its arenas out of its headroom. No choice rests on it.
local core = require "npp.core"
local devices = require "npp.devices"

local dequantized = {}

-- The arenas of the first plan under some choices. It is for the largest batch, and later plans
-- stay within its peak.
---@type table<npp.Choices, table<string, integer>>
local first_arenas = setmetatable({}, { __mode = "k" })

---@param plan npp.Plan
---@param entry npp.DevicePlan
---@param sizes { total: integer, largest: integer }
---@param limit integer?
---@return integer
local function wanted_bytes(plan, entry, sizes, limit)
  local free = entry.budget_bytes - entry.phases.training
  local least = math.min(sizes.total, 2 * sizes.largest) -- enough to work a weight ahead
  local bytes = math.min(plan.micro_batches > 1 and sizes.total or least, limit or free // 2, free)
  return bytes >= least and bytes or 0
end

---Adds it to a training plan that fits, once.
---@param plan npp.Plan
---@param program npp.Program
---@param limit? integer bytes on each GPU; default: half of what a step leaves free
function dequantized.add(plan, program, limit)
  if plan.has_dequantized then
    return
  end
  local first, sizes, arenas = first_arenas[plan.choices] or {}, program.handle:dequantized(), {}
  for _, entry in ipairs(plan.devices) do
    local device, needed = entry.device, entry.activation_bytes + entry.workspace_bytes
    local own = devices.kind(device) == "cuda" and sizes[entry.like or device]
    local bytes = own and wanted_bytes(plan, entry, own, limit) or 0
    first[device] = first[device] or needed + bytes
    entry.dequantized_bytes = math.max(math.min(bytes, first[device] - needed), 0)
    arenas[device] = needed + entry.dequantized_bytes
  end
  first_arenas[plan.choices], plan.has_dequantized = first, true
  plan:add_phase("training", arenas)
end

---Takes it, before a step. A GPU that no longer has the room does without.
---@param plan npp.Plan
function dequantized.reserve(plan)
  for _, entry in ipairs(plan.devices) do
    if entry.dequantized_bytes > 0 and not devices.is_remote(entry.device) then
      local bytes = entry.activation_bytes + entry.workspace_bytes + entry.dequantized_bytes
      if not core.widen_arena(entry.device, bytes) then
        entry.dequantized_bytes = 0
      end
    end
  end
end

return dequantized
