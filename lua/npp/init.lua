-- npplua's public names. docs/api.md describes them.
local core = require "npp.core"
local devices = require "npp.devices"
local ops = require "npp.ops"
local ranks = require "npp.ranks"
local rl = require "npp.rl"
local safetensors = require "npp.safetensors"

return {
  version = core.version,
  rank = ranks.rank,
  world_size = ranks.count,
  ---Waits until every rank has called it.
  barrier = function()
    ranks.meet "npp.barrier"
  end,

  load = require "npp.load",
  register_family = require("npp.models").register,
  data = require "npp.data",
  media = { processor = require("npp.media").processor },
  train = require "npp.train",
  dpo = rl.dpo,
  train_reward = rl.train_reward,
  ppo = rl.ppo,
  grpo = rl.grpo,
  sweep = require "npp.sweep",
  evaluate = require("npp.evaluation").evaluate,
  metrics = require "npp.metrics",
  checkpoint = require "npp.train.checkpoint",
  pipeline = require("npp.pipeline").new,
  optim = require "npp.optim",
  hold_signals = require("npp.signals").hold,
  schedules = require "npp.schedules",

  devices = devices.all,
  memory = devices.memory,
  profile = require("npp.report.trace").around,

  tensor = require("npp.tensor").from,
  full = ops.full,
  safetensors = { load = safetensors.load, save = safetensors.save },
  json = require "npp.json",
}
