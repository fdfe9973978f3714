-- A run as it was between two steps, kept in the host's memory. It holds what a checkpoint holds,
-- but for the weights that the run cannot change.
local core = require "npp.core"
local optim = require "npp.optim"
local options = require "npp.options"
local plain = require "npp.train.plain"

---@class npp.Snapshot
---@field step integer
---@field bytes integer
---@field is_wanted? boolean the user asked for it, so it does not make way for others
---@field diverged? boolean whether the step's loss was not finite
---@field loss? number the step's
---@field private run npp.Run
---@field private values table<npp.Tensor, string>
---@field private state table packed
---@field private optimizer table its options and counters
---@field private pipeline table
---@field private logged table<string, integer>
---@field private saved_step integer
---@field private saved_path? string
local Snapshot = {}
Snapshot.__index = Snapshot

---@param run npp.Run
---@return integer bytes that a snapshot of it takes: the weights that learn, and two moments
function Snapshot.size(run)
  local bytes = 0
  for _, tensor in ipairs(run.optimizer.tensors) do
    bytes = bytes + 3 * tensor:size()
  end
  return bytes
end

---@param run npp.Run
---@return npp.Snapshot
function Snapshot.take(run)
  local optimizer = run.optimizer
  local self = setmetatable({
    run = run,
    step = run.state.step,
    bytes = Snapshot.size(run),
    values = {},
    state = plain.pack(run.state, "run"),
    optimizer = options.select(optimizer, optim.OPTIONS),
    pipeline = run.pipeline:state(),
    logged = run.log:counts(),
    saved_step = run.saved_step,
    saved_path = run.saved_path,
  }, Snapshot)
  for _, counter in ipairs(optim.COUNTERS) do
    self.optimizer[counter] = optimizer[counter]
  end
  run.settings.model:load_weights()
  for _, weight in ipairs(optimizer.tensors) do
    for _, tensor in ipairs { weight, table.unpack(optimizer:moments_of(weight)) } do
      self.values[tensor] = tensor:bytes()
    end
  end
  return self
end

---Puts the run back, in memory alone: until `rewind_folder`, a later snapshot can undo that.
function Snapshot:restore()
  local run = self.run
  run.pipeline:restore(self.pipeline)
  for tensor, bytes in pairs(self.values) do
    tensor:storage():write(bytes)
    tensor.edits = (tensor.edits or 0) + 1
  end
  for name, value in pairs(self.optimizer) do
    run.optimizer[name] = value
  end
  for name in pairs(run.state) do -- the loop holds this very table
    run.state[name] = nil
  end
  for name, value in pairs(plain.unpack(self.state)) do
    run.state[name] = value
  end
end

---For one that is taken after `restore`, while the folder still holds what came later.
---@param restored npp.Snapshot
function Snapshot:share_folder(restored)
  self.logged, self.saved_step, self.saved_path =
    restored.logged, restored.saved_step, restored.saved_path
end

---Makes the run's folder agree: later checkpoints are set aside, and later lines of the logs go.
function Snapshot:rewind_folder()
  local run = self.run
  run.folder:rewind(self.step)
  run.log:rewind(self.logged)
  local is_there = self.saved_path and core.file_kind(self.saved_path) -- it may have been pruned
  run.saved_step, run.saved_path = is_there and self.saved_step or 0, is_there and self.saved_path
  run:keep_best(run.folder.path)
end

return Snapshot
