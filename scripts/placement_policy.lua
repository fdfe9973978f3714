-- A placement policy of one's own: the first device also drives a display, so it is to do at most a
-- third of the work. It prints the plan beside that of "auto", and reads no weights.
--
--   npplua scripts/placement_policy.lua [MODEL [DEVICE DEVICE]]
local npp = require "npp"

local FIRST_SHARE = 1 / 3

---Tries every cut between two devices, and takes the quickest that fits and spares the first.
---@param units npp.UnitSummary[]
---@param devices npp.DeviceSummary[]
---@param costs npp.Costs
---@return table map
local function spare_the_first(units, devices, costs)
  local first, second, best = devices[1].device, devices[2].device, nil
  for cut = 1, #units - 1 do
    local estimate = costs:best {
      { device = first, first = 1, last = cut },
      { device = second, first = cut + 1, last = #units },
    }
    local own, other = estimate.devices[first].seconds, estimate.devices[second].seconds
    if not best or own <= FIRST_SHARE * (own + other) and costs.is_better(estimate, best) then
      best = estimate
    end
  end
  return costs:map(best)
end

local name = arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct"
local devices = { arg[2] or "cpu:0", arg[3] or "cpu:1" }
for _, policy in ipairs { "auto", spare_the_first } do
  local model <close> =
    npp.load(name, { quantize = "nf4", devices = devices, device_map = policy, weights = false })
  model:add_lora { r = 16 }
  print(policy == "auto" and "auto:" or "\nsparing the first device:")
  print(model:plan { batch_size = 16, max_length = 256 })
end
