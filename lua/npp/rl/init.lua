-- Preference and reinforcement training. Each call takes npp.train's options, and those of its
-- trainer in TRL; docs/preferences.md and docs/reinforcement.md list them.
local DPO = require "npp.rl.dpo"
local GRPO = require "npp.rl.grpo"
local Objective = require "npp.rl.objective"
local PPO = require "npp.rl.ppo"
local RewardTraining = require "npp.rl.reward_model"

local rl = {}

---Direct preference optimization of an adapter, on data in the form "preference".
---@param settings npp.DpoOptions
---@return npp.TrainingSummary
function rl.dpo(settings)
  return Objective.train(DPO, settings)
end

---Trains a classifier with one label to be a reward model, on data in the form "preference".
---@param settings npp.RewardOptions
---@return npp.TrainingSummary
function rl.train_reward(settings)
  return Objective.train(RewardTraining, settings)
end

---PPO with a value head, on data in the form "prompt". The reward is a function or a classifier.
---@param settings npp.PpoOptions
---@return npp.TrainingSummary
function rl.ppo(settings)
  return Objective.train(PPO, settings)
end

---GRPO, on data in the form "prompt". The reward is a function, a classifier or a list of those.
---@param settings npp.GrpoOptions
---@return npp.TrainingSummary
function rl.grpo(settings)
  return Objective.train(GRPO, settings)
end

return rl
