-- On GPUs, whose queues run as late as their events allow, a sweep's trials are the CPU's runs.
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
end)
