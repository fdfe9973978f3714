-- What training should reach, as comparisons of measurements. bench/targets.lua takes those.
local fortunes = require "npp.bench.fortunes"
local tables = require "npp.tables"

---@class npp.Measurement
---@field job table how it differs from the usual job, which is 4 x 256 tokens in NF4
---@field module? string of lua/npp/bench; default "measure"
---@field environment? table<string, string>
---@field peer? "eager"|"compiled" the Python stack's, and not ours

---@class npp.Goal
---@field name string
---@field least? number
---@field most? number
---@field needs npp.Measurement[]
---@field judge fun(...: table): number, string from their figures, its value and how it came about

---Goals whose measurements are taken by turns.
---@class npp.GoalCase
---@field name string
---@field goals npp.Goal[]

local goals = {}

local AVX2 = { NPP_CPU_ISA = "avx2", ONEDNN_MAX_CPU_ISA = "AVX2" }
local TEXT_STEPS = 7

---@param field string
---@param unit string
---@param digits? integer
---@return fun(a: table, b: table): number, string
local function ratio(field, unit, digits)
  local number = ("%%.%df"):format(digits or 0)
  return function(a, b)
    local padding = a.padding and ("; %.0f%% of the peer's are padding"):format(100 * a.padding)
      or ""
    return a[field] / b[field],
      ("%s / %s %s%s"):format(number:format(a[field]), number:format(b[field]), unit, padding)
  end
end

local speed = ratio("tokens_per_s", "tokens/s")

---@param figures table
---@return number
---@return string
local function share_of_gemm(figures)
  local rates = { figures.gflops, figures.onednn_gflops, figures.compute }
  return rates[1] / rates[2], ("%.0f / %.0f GFLOP/s in %s"):format(table.unpack(rates))
end

---@param job table
---@param hardware string
---@return npp.Goal[]
local function training(job, hardware)
  local list = {}
  local function with(changes, others)
    return tables.merge({ job = tables.merge(job, changes) }, others)
  end
  local function add(name, least, judge, ...)
    list[#list + 1] = { name = name, least = least, judge = judge, needs = { ... } }
  end
  local float, nf4 = with { base = "float" }, with { base = "nf4" }
  local compiled = with({ base = "float" }, { peer = "compiled" })
  for _, base in ipairs { "int8", "nf4" } do
    add(base .. " / float", 0.95, speed, with { base = base }, float)
  end
  add("nf4 / peer in nf4", 2, speed, nf4, with({ base = "nf4" }, { peer = "eager" }))
  for _, base in ipairs { "int8", "nf4" } do
    add(base .. " / peer compiled", 1.4, speed, with { base = base }, compiled)
    if hardware:find "bf16" then
      add(base .. " / oneDNN, bf16", 0.6, share_of_gemm, with { base = base, dtype = "bf16" })
    end
    local wide = { base = base, dtype = "f32" }
    add(base .. " / oneDNN, f32", 0.85, share_of_gemm, with(wide))
    if hardware:find "avx512" then
      add(base .. " / oneDNN, avx2", 0.85, share_of_gemm, with(wide, { environment = AVX2 }))
    end
  end
  return list
end

---@param is_small boolean whether the weights are a small part of the peer's memory
---@return npp.Goal[]
local function memory_and_start(is_small)
  local list = {
    {
      name = "memory / peer's",
      most = is_small and 1 / 10 or 1 / 8,
      needs = { { job = {} }, { job = {}, peer = "eager" } },
      judge = ratio("peak_mib", "MiB"),
    },
  }
  for _, base in ipairs { "int8", "nf4" } do
    local job = { base = base }
    list[#list + 1] = {
      name = base .. " start-up / peer's",
      most = 1 / 10,
      needs = { { job = job }, { job = job, peer = "eager" } },
      judge = ratio("startup_s", "s", 2),
    }
  end
  return list
end

---@type npp.Goal
local STAGES = {
  name = "two stages / one core",
  least = 1.8,
  needs = {
    {
      job = { batch = 16, micro_batch_size = 1, devices = { "cpu:0", "cpu:1" } },
      environment = { NPP_NUM_THREADS = "2" },
    },
    { job = { batch = 16, micro_batch_size = 1 }, environment = { NPP_NUM_THREADS = "1" } },
  },
  judge = speed,
}

local TEXT = { batch = fortunes.BATCH, length = fortunes.LENGTH, steps = TEXT_STEPS, text = true }

---@type npp.Goal
local REAL_TEXT = {
  name = "real tokens / peer's",
  least = 3,
  needs = { { job = TEXT }, { job = TEXT, peer = "eager" } },
  judge = speed,
}

---@type npp.Goal
local GENERATION = {
  name = "generation / bandwidth",
  least = 0.6,
  needs = { { module = "generation", job = { base = "int8" } } },
  judge = function(figures)
    local rates = { figures.rate, figures.limit, figures.tokens_per_s }
    return rates[1] / rates[2], ("%.1f / %.1f GB/s, %.0f tokens/s"):format(table.unpack(rates))
  end,
}

local LONG, SHORT = { batch = 1, length = 8192, steps = 1 }, { batch = 1, length = 2048, steps = 1 }

---@type npp.Goal[]
local GROWTH = {
  {
    name = "memory, 8192 / 2048 tokens",
    most = 4,
    needs = { { job = LONG }, { job = SHORT } },
    judge = ratio("working_mib", "MiB beyond the weights"),
  },
  {
    name = "memory, all / 1/8 of the vocabulary",
    most = 1.01,
    needs = { { job = SHORT }, { job = tables.merge(SHORT, { vocabulary_share = 8 }) } },
    judge = ratio("working_mib", "MiB beyond the weights"),
  },
}

---@param model string
---@param hardware string a CPU device's description
---@return npp.GoalCase[]
function goals.of(model, hardware)
  local cases = {}
  for _, size in ipairs { { 4, 256 }, { 1, 2048 } } do
    for _, adapted in ipairs { "q,v", "all" } do
      local job = { batch = size[1], length = size[2] }
      job.targets = adapted == "all" and "all-linear" or nil
      local name = ("%dx%d %s"):format(size[1], size[2], adapted)
      cases[#cases + 1] = { name = name, goals = training(job, hardware) }
    end
  end
  for _, goal in ipairs(memory_and_start(model == "smollm2-135m")) do
    table.insert(cases[1].goals, goal)
  end
  cases[#cases + 1] = { name = "16x256 q,v", goals = { STAGES } }
  cases[#cases + 1] = { name = "fortunes", goals = { REAL_TEXT } }
  cases[#cases + 1] = { name = "one row", goals = { GENERATION } }
  cases[#cases + 1] = model == "qwen2.5-0.5b" and { name = "one row", goals = GROWTH } or nil
  return cases
end

return goals
