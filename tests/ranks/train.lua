-- npp.train, with a mishap after the third step if one is named.
--   train.lua FOLDER everywhere|each_rank REPLICAS BATCH_SIZE [MISHAP RANK]
local core = require "npp.core"
local npp = require "npp"
local parallel = require "support.parallel"

local folder, placement, replicas, batch_size, mishap, victim = ...

local MISHAPS = {
  error = function()
    error "a fault of one rank's"
  end,
  stop = function(run)
    run.should_training_stop = true
  end,
  cut = function()
    assert(os.execute "ip link set npp0 down")
  end,
}

local function strike(run)
  if MISHAPS[mishap] then
    MISHAPS[mishap](run)
  else
    os.execute(("kill -%s %d"):format(mishap, core.process_id()))
  end
end

parallel.train(parallel[placement](), {
  output_dir = folder,
  data_parallel = tonumber(replicas),
  batch_size = tonumber(batch_size),
  save_steps = 2,
  resume = true,
  callbacks = {
    {
      on_step_begin = function(run)
        if run.step == 3 and npp.rank == tonumber(victim) then
          strike(run)
        end
      end,
    },
  },
})
print(("rank %d is done"):format(npp.rank))
