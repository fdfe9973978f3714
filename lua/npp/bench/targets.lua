-- `npplua bench --targets`: measures the goals of bench/goals.lua, and says which are met.
local core = require "npp.core"
local errors = require "npp.errors"
local fortunes = require "npp.bench.fortunes"
local goals = require "npp.bench.goals"
local json = require "npp.json"
local launch = require "npp.bench.launch"
local scope = require "npp.scope"
local shapes = require "npp.bench.shapes"
local tables = require "npp.tables"

local targets = { SHAPES = { "smollm2-135m", "opt-350m", "qwen2.5-0.5b" } }

local USUAL = { base = "nf4", batch = 4, length = 256, accumulate = 1, schedule = "1f1b" }
local CPU = { task = "causal_lm", devices = { "cpu:0" } }

---@param args table
---@param model string
---@param need npp.Measurement
---@param compute string the processor's fastest type, which is both stacks' by default
---@return npp.Measurement need with its whole job
local function complete(args, model, need, compute)
  local job = { model = model, steps = args.steps, dtype = compute, devices = CPU.devices }
  return tables.merge(need, { job = tables.merge(USUAL, job, need.job) })
end

---@param args table
---@param need npp.Measurement
---@return table figures
local function measure(args, need)
  local job, padding = tables.merge(need.job), nil
  job.model = shapes.resolve(job.model, args.shapes, job.vocabulary_share)
  job.batches = job.text and os.tmpname()
  local _ <close> = scope.on_exit(function()
    if job.batches then
      os.remove(job.batches)
    end
  end)
  if job.batches then
    padding = fortunes.write(job.model, job.steps, job.batches)
  end
  local figures = need.peer and launch.peer(args.peer, job, job.dtype, CPU, need.peer == "compiled")
    or launch.ours(need.module or "measure", job, need.environment)
  figures.padding = padding
  return figures
end

---Of several rounds, a measurement keeps the best of each figure, and of each limit too.
---@param kept table?
---@param figures table
---@return table
local function best(kept, figures)
  for _, field in ipairs { "tokens_per_s", "gflops", "onednn_gflops", "rate", "limit" } do
    figures[field] = kept and kept[field] and math.max(kept[field], figures[field])
      or figures[field]
  end
  figures.startup_s = kept and kept.startup_s and math.min(kept.startup_s, figures.startup_s)
    or figures.startup_s
  return figures
end

---@param args table
---@param label string
---@param goal npp.Goal
---@return boolean
local function is_wanted(args, label, goal)
  for _, need in ipairs(goal.needs) do
    if need.peer and not args.peer then
      return false
    end
  end
  for _, words in ipairs(args.targets) do
    local has_all = true
    for word in words:gmatch "%S+" do
      has_all = has_all and label:find(word, 1, true) ~= nil
    end
    if has_all then
      return true
    end
  end
  return #args.targets == 0
end

---@param args table
---@param result table
local function show(args, result)
  local bound = result.least and (">= %g"):format(result.least) or ("<= %g"):format(result.most)
  print(
    args.json and json.encode(result)
      or ("%-13s %-11s %-35s %6.3f  %-8s %-6s  %s"):format(
        result.model,
        result.case,
        result.goal,
        result.value,
        bound,
        result.met and "met" or "MISSED",
        result.detail
      )
  )
  io.stdout:flush()
end

---@param args table
---@param model string
---@param case npp.GoalCase
---@param compute string
---@return integer count of the goals that were wanted
local function run_case(args, model, case, compute)
  local wanted, needs, keys, figures = {}, {}, {}, {}
  for _, goal in ipairs(case.goals) do
    if is_wanted(args, table.concat({ model, case.name, goal.name }, " "), goal) then
      wanted[#wanted + 1], keys[goal] = goal, {}
      for i, need in ipairs(goal.needs) do
        local key = json.encode(complete(args, model, need, compute))
        needs[#needs + 1] = not needs[key] and key or nil
        needs[key], keys[goal][i] = true, key
      end
    end
  end
  for _ = 1, args.rounds do
    for _, key in ipairs(needs) do
      figures[key] = best(figures[key], measure(args, json.decode(key, "a measurement")))
    end
  end
  for _, goal in ipairs(wanted) do
    local own = {}
    for i, key in ipairs(keys[goal]) do
      own[i] = figures[key]
    end
    local result = { model = model, case = case.name, goal = goal.name }
    result.least, result.most, result.value, result.detail =
      goal.least, goal.most, goal.judge(table.unpack(own))
    result.met = result.value >= (goal.least or 0) and result.value <= (goal.most or math.huge)
    show(args, result)
  end
  return #wanted
end

---@param args table of `npplua bench`
---@param models string[]
function targets.run(args, models)
  local device, count = core.device "cpu:0", 0
  if not args.json then
    print(("%s, %d threads"):format(device.description, device.threads))
  end
  for _, model in ipairs(models) do
    for _, case in ipairs(goals.of(model, device.description)) do
      count = count + run_case(args, model, case, device.compute)
    end
  end
  errors.check(count > 0, "no target has those words; one that names the peer needs --peer")
end

return targets
