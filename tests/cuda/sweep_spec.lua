-- On GPUs, whose queues run as late as their events allow, a sweep's trials are the CPU's runs.
local core = require "npp.core"
local cuda = require "cuda.support"
local runs = require "support.runs"
local sweeps = require "support.sweeps"

describe("a sweep on GPUs", function()
  it(
    "gives each trial's run alone, in bundles and out of them",
    cuda.on("86,86", function()
      local model <close> = sweeps.model { devices = cuda.names(2), device_map = "balanced" }
      local grid = { r = { 2, 5 }, use_dora = { false, true } }
      local results = sweeps.run { model = model, grid = grid, max_steps = 2 }
      assert.same({ 4, 2 }, { results.together, results.bundled })
      assert.same({ "done", "done", "done", "done" }, runs.column(results.trials, "status"))
      local on_cpu <close> = sweeps.model()
      sweeps.assert_alone(results, on_cpu, { max_steps = 2 })
    end)
  )

  it(
    "spends no memory on dequantized weights, which its plan does not have",
    cuda.on("86", function()
      local function peak(limit)
        local model <close> = sweeps.model { devices = { 0 }, quantize = "nf4" }
        core.reset_peaks()
        local settings = { model = model, grid = { r = { 2, 5 } }, max_steps = 1 }
        settings.max_dequantized = limit
        assert.equal(2, sweeps.run(settings).together)
        return core.device("cuda:0").peak_bytes
      end
      assert.equal(peak(0), peak(nil))
    end)
  )
end)
