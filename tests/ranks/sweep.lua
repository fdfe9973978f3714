-- Sweeps of a model that spans the ranks, and of one that each rank has. A trial fails on rank 1.
--   sweep.lua FOLDER
local npp = require "npp"
local sweeps = require "support.sweeps"

local folder = ...
local function fail(run)
  assert(not (npp.rank == 1 and run.output_dir:find "2$"), "a callback's error")
end
for _, way in ipairs { "pipeline", "replicas" } do
  local map = way == "pipeline" and "balanced" or { [""] = npp.rank }
  local model <close> = sweeps.model { devices = npp.devices(), device_map = map }
  local results = sweeps.run {
    model = model,
    output_dir = folder .. "/" .. way,
    grid = { r = { 2, 3, 4 } },
    batch_size = way == "pipeline" and 4 or 2,
    max_steps = 2,
    callbacks = { { on_step_end = fail } },
  }
  assert(results.together == 1 and results.by_number[2].status == "failed" and results.best)
end
print(("rank %d is done"):format(npp.rank))
