-- On GPUs, whose queues run as late as their events allow, a sweep's trials are the CPU's runs.
local core = require "npp.core"
local cuda = require "cuda.support"
local npp = require "npp"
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

  it(
    "keeps to max_memory, dequantized weights included",
    cuda.on("86", function()
      local lora = { r = 64, target_modules = "all-linear" }
      local alone <close> = sweeps.model({ devices = { "cuda:0" } }):add_lora(lora)
      local entry = alone:plan({ batch_size = 4, micro_batch_size = 2, max_length = 15 }).devices[1]
      local each = entry.adapter_bytes + entry.optimizer_bytes
      local limit = entry.peak_bytes - entry.dequantized_bytes + each * 21 // 10
      alone:close()
      local model <close> =
        sweeps.model { devices = { "cuda:0" }, max_memory = { ["cuda:0"] = limit } }
      local grid = { lora_seed = { 1, 2, 3, 4 } }
      local results = sweeps.run { model = model, lora = lora, grid = grid, max_steps = 2 }
      assert.same({ 3, "done" }, { results.together, results.trials[4].status })
      for _, use in ipairs(npp.memory()) do
        assert(use.device ~= "cuda:0" or use.peak_bytes <= limit, use.peak_bytes - limit)
      end
    end)
  )
end)
