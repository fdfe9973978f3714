-- A plan as people read it: a table with a bar for each device, and what follows from it.
local format = require "npp.format"
local schedules = require "npp.schedules"

local text = {}

local BAR_WIDTH = 20
local COLUMNS = { "weight", "adapter", "optimizer", "activation", "workspace", "peak", "headroom" }
local MARKS = { weight = "#", adapter = "+", optimizer = "+", activation = "=", workspace = "-" }

---@param names string[] of units, in order
---@return string as in "0-3,16-19", of those that are numbered
function text.layers(names)
  local runs = {}
  for _, name in ipairs(names) do
    local number, run = tonumber(name:match "%.(%d+)$"), runs[#runs]
    if number and run and (run[2] == number - 1 or run[2] == number) then -- two sides of a layer
      run[2] = number
    elseif number then
      runs[#runs + 1] = { number, number }
    end
  end
  for i, run in ipairs(runs) do
    runs[i] = run[1] == run[2] and tostring(run[1]) or run[1] .. "-" .. run[2]
  end
  return runs[1] and table.concat(runs, ",") or "none"
end

---The budget, filled with a step's parts; "~" is what another phase needs beyond them.
---@param entry npp.DevicePlan
---@return string
local function bar(entry)
  local scale = BAR_WIDTH / math.max(entry.budget_bytes, entry.peak_bytes, 1)
  local filled, bytes = "", 0
  for _, column in ipairs(COLUMNS) do
    if column ~= "headroom" then
      bytes = MARKS[column] and bytes + entry[column .. "_bytes"] or entry.peak_bytes
      filled = filled .. (MARKS[column] or "~"):rep(math.floor(bytes * scale + 0.5) - #filled)
    end
  end
  return "["
    .. filled
    .. (" "):rep(BAR_WIDTH - #filled)
    .. (entry.headroom_bytes < 0 and ">" or "]")
end

---@param plan npp.Plan
---@return string
local function device_table(plan)
  local rows = {
    {
      "device",
      "layers",
      "weights",
      "adapters",
      "optimizer",
      "activations",
      "workspace",
      "peak",
      "headroom",
      "busy",
    },
  }
  for i, entry in ipairs(plan.devices) do
    local row = { entry.device, text.layers(entry.units) }
    for _, column in ipairs(COLUMNS) do
      local bytes = entry[column .. "_bytes"]
      row[#row + 1] = (bytes < 0 and "-" or "") .. format.bytes(math.abs(bytes))
    end
    row[#row + 1] = ("%3.0f%%"):format(100 * entry.busy)
    row[#row + 1] = bar(entry)
    rows[i + 1] = row
  end
  return format.columns(rows)
end

---@param plan npp.Plan one that offloads
---@return string
function text.offload(plan)
  local parts = {}
  for _, place in ipairs { { "cpu", "in host memory" }, { "disk", "on disk" } } do
    local storage = plan.offload[place[1]]
    parts[#parts + 1] = storage
      and ("%s of weights are kept %s"):format(format.bytes(storage.bytes), place[2])
  end
  return table.concat(parts, ", and ")
end

---@param plan npp.Plan
---@return string[] sentences what is over its budget, and by how much
local function excesses(plan)
  local list = {}
  for _, entry in ipairs(plan.devices) do
    for _, phase in ipairs { "training", "evaluation", "generation", "loading" } do
      if entry.headroom_bytes < 0 and entry.phases[phase] == entry.peak_bytes then
        local excess, budget = format.bytes(-entry.headroom_bytes), format.bytes(entry.budget_bytes)
        list[#list + 1] = ("%s has %s, and %s needs %s too much"):format(
          entry.device,
          budget,
          phase,
          excess
        )
        break
      end
    end
  end
  for _, place in ipairs { "cpu", "disk" } do
    local storage = plan.offload[place]
    if storage and storage.headroom_bytes < 0 then
      list[#list + 1] = ("%s has %s, and %s are offloaded, which is %s too much"):format(
        place == "cpu" and "host memory" or "the disk",
        format.bytes(storage.budget_bytes),
        format.bytes(storage.bytes),
        format.bytes(-storage.headroom_bytes)
      )
    end
  end
  return list
end

---@param plan npp.Plan
---@return string
function text.of(plan)
  local lines = { device_table(plan) }
  local function add(label, pattern, ...)
    lines[#lines + 1] = ("%-15s" .. pattern):format(label .. ":", ...)
  end
  add("bars", "# weights, + adapters and optimizer, = activations, - workspace, ~ the rest")
  local replicas = plan.replicas > 1 and (", in each of %d replicas"):format(plan.replicas) or ""
  local schedule = schedules.name(plan.schedule)
  add(
    "micro-batches",
    "%d of at most %d tokens (%s)%s",
    plan.micro_batches,
    plan.tokens,
    schedule,
    replicas
  )
  add(
    "recomputed",
    "%s",
    plan.recomputed[1] and "layers " .. text.layers(plan.recomputed) or "nothing"
  )
  if next(plan.offload) then
    add("offloaded", "%s", text.offload(plan))
  end
  local spared = {}
  for _, entry in ipairs(plan.devices) do
    spared[#spared + 1] = entry.dequantized_bytes > 0
        and ("%s on %s"):format(format.bytes(entry.dequantized_bytes), entry.device)
      or nil
  end
  if spared[1] then
    add("dequantized", "%s, in the peak but not needed to fit", table.concat(spared, ", "))
  end
  local source = plan.is_measured and "rates measured here" or "nominal rates"
  add(
    "a step",
    "%.3g s, %.0f tokens/s, at %s",
    plan.seconds,
    plan.batch_tokens / plan.seconds,
    source
  )
  local first = plan.devices[1]
  local owner = first.device:find "^cpu" and "for the process" or "on each GPU"
  add("reserve", "%s %s, outside the budgets", format.bytes(first.reserve_bytes), owner)
  for _, warning in ipairs(plan.warnings) do
    add("warning", "%s", warning)
  end
  for _, excess in ipairs(plan.fits and {} or excesses(plan)) do
    add("does not fit", "%s", excess)
  end
  for _, advice in ipairs(plan.advice) do
    add(plan.fits and "no offload" or "would fit", "%s", advice)
  end
  return table.concat(lines, "\n")
end

return text
