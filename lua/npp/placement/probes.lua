-- Measures a model's devices, so that a plan can predict seconds on this machine. Each probe is a
-- few ops like the model's own, run on all the devices at once; it corrects the nominal rates of
-- the work that it is made of. No choice ever rests on these figures.
local Graph = require "npp.graph"
local Tensor = require "npp.tensor"
local core = require "npp.core"
local ops = require "npp.ops"
local rates = require "npp.placement.rates"
local scope = require "npp.scope"

local probes = {}

local MOST_TOKENS, MOST_WIDTH, RANK = 1024, 2048, 16
local SECONDS, LEAST_RUNS, MOST_RUNS = 0.08, 3, 100 -- of each probe

---@class npp.Bench what a probe is recorded with
---@field compute string
---@field tokens integer
---@field length integer
---@field width integer
---@field head_size integer
---@field layers npp.Linear[] of a block
---@field make fun(dtype: string, shape: integer[]): npp.Tensor on the device being recorded

---Each gives the last results of its ops. They are in the order in which they correct one another.
---@type { kinds: string[], record: fun(bench: npp.Bench, graph: npp.Graph): npp.Tensor[] }[]
local PROBES = {
  {
    kinds = { "elements" },
    record = function(bench)
      local x = bench.make("f32", { bench.tokens, bench.width })
      local wide = bench.make(bench.compute, { bench.tokens, 3 * bench.width })
      local normed = ops.apply("norm", { x }, { epsilon = 1e-5, dtype = bench.compute })
      local back = ops.apply("norm_back", { normed, x }, { epsilon = 1e-5, dtype = "f32" })
      return { back, (ops.apply("unary", { wide, wide }, { fn = "silu" })) }
    end,
  },
  {
    kinds = { "products", "weights" },
    record = function(bench)
      local results, attrs = {}, { compute = bench.compute }
      for i, layer in ipairs(bench.layers) do
        local inputs = math.min(layer.in_features, 2 * MOST_WIDTH)
        local outputs = math.min(layer.out_features, 2 * MOST_WIDTH * MOST_WIDTH // inputs)
        local weight = bench.make(layer.weight.dtype, { outputs, inputs })
        local y = ops.apply(
          "linear",
          { bench.make(bench.compute, { bench.tokens, inputs }), weight },
          attrs
        )
        results[i] = ops.apply("linear_dx", { y, weight }, attrs)
      end
      return results
    end,
  },
  {
    kinds = { "thin" },
    record = function(bench)
      local attrs, x =
        { compute = bench.compute }, bench.make(bench.compute, { bench.tokens, bench.width })
      local factor = bench.make("f32", { RANK, bench.width })
      local u = ops.apply("linear", { x, factor }, attrs)
      local slope = ops.apply("linear_dw", { u, x }, { compute = bench.compute, dtype = "f32" })
      return { slope, (ops.apply("linear_dx", { u, factor }, attrs)) }
    end,
  },
  {
    kinds = { "attention" },
    record = function(bench, graph)
      local heads, rows = math.max(bench.width // bench.head_size, 1), bench.tokens // bench.length
      local x = bench.make(bench.compute, { rows * bench.length, heads * bench.head_size })
      local spans = graph:input("spans", "i32", { rows, 4 }, function()
        local list = {}
        for first = 0, (rows - 1) * bench.length, bench.length do
          table.move({ first, bench.length, first, bench.length }, 1, 4, #list + 1, list)
        end
        return list
      end)
      local attrs = { compute = bench.compute, heads = heads, kv_heads = heads, causal = true }
      local o, lse = ops.apply("attention", { x, x, x, spans }, attrs)
      return { (ops.apply("attention_back", { o, x, x, x, o, lse, spans }, attrs)) }
    end,
  },
}

---@param model npp.Model
---@param tokens integer
---@param length integer
---@return npp.Bench
local function describe_bench(model, tokens, length)
  local bench = { compute = model.dtype, tokens = math.min(tokens, MOST_TOKENS), layers = {} }
  bench.length = math.min(length, bench.tokens)
  bench.width = math.min(model.net.head.in_features, MOST_WIDTH)
  for _, unit in ipairs(model.net.units) do
    if unit.attention_width > 0 and not bench.head_size then
      bench.head_size = unit.head_size
      for _, module in ipairs(unit.modules) do
        bench.layers[#bench.layers + 1] = module.kind == "linear" and not module.experts and module
          or nil
      end
    end
  end
  return bench
end

---It goes by the runs' own times, which all ranks see alike, so that they stop together.
---@param program npp.Program
---@return number[] seconds of each stage: the median of its runs
local function time_stages(program)
  local times, spent = {}, 0
  program:run() -- the first is slower
  repeat
    for _, action in ipairs(select(2, program:run())) do
      times[action.stage] = times[action.stage] or {}
      table.insert(times[action.stage], action.stop - action.start)
      spent = spent + (action.stop - action.start)
    end
  until #times[1] >= LEAST_RUNS and spent > SECONDS or #times[1] == MOST_RUNS
  for stage, list in ipairs(times) do
    table.sort(list)
    times[stage] = list[(#list + 1) // 2]
  end
  return times
end

---@param probe table
---@param bench npp.Bench
---@param used string[]
---@param measured table<string, npp.Rates>
local function run_probe(probe, bench, used, measured)
  local tensors, outputs = {}, {}
  local _ <close> = scope.on_exit(function()
    for _, tensor in ipairs(tensors) do
      tensor:close()
    end
    core.release_arenas()
  end)
  local graph <close> = Graph.new(used[1])
  graph:record(function()
    for _, device in ipairs(used) do
      graph:use_device(device)
      function bench.make(dtype, shape)
        local attrs = { shape = shape, shift = 0.01, device = device }
        local values <close> = ops.run_now("fill", {}, attrs)[1]
        table.insert(tensors, Tensor.declare(device, dtype, shape))
        return tensors[#tensors]:allocate():assign(values)
      end
      for _, result in ipairs(probe.record(bench, graph)) do
        outputs[#outputs + 1] = result:columns(1, 1) -- an op whose result is not read is dropped
      end
    end
  end)
  local program <close> = graph:compile(outputs)
  local seconds = time_stages(program)
  for stage, work in ipairs((program:profile())) do
    local rate = measured[used[stage]]
    local all = rates.seconds(rate, work, bench.length)
    for _, kind in ipairs(probe.kinds) do
      work[kind] = 0
    end
    local others = rates.seconds(rate, work, bench.length)
    local factor = math.max(seconds[stage] - others, seconds[stage] / 4) / (all - others)
    for _, kind in ipairs(all > others and probe.kinds or {}) do
      rate[kind] = rate[kind] * factor
    end
  end
end

---It takes a second or so, and some tens of MiB on each device.
---@param model npp.Model
---@param tokens integer in a micro-batch
---@param length integer of a row
---@return table<string, npp.Rates> by device
function probes.rates(model, tokens, length)
  local used, measured, bench = model:used_devices(), {}, describe_bench(model, tokens, length)
  for _, device in ipairs(used) do
    measured[device] = rates.nominal(model, device, used)
  end
  for _, probe in ipairs(PROBES) do
    run_probe(probe, bench, used, measured)
  end
  return measured
end

return probes
