-- The losses of a preference pair, by TRL's names for `loss_type` and `f_divergence_type`.

---Tensors with an item for each pair.
---@class npp.Pair
---@field chosen npp.Tensor the log of the ratio of its probability to the reference's
---@field rejected npp.Tensor likewise
---@field margin npp.Tensor the chosen one's score less the rejected one's
---@field mean_margin npp.Tensor the same, of scores that are divided by their lengths

---@class npp.PairSettings
---@field beta number
---@field label_smoothing number
---@field discopop_tau number
---@field [string] any

local MOST_EXPONENT = 80 -- within f32's range

---@param x npp.Tensor
---@return npp.Tensor
local function square(x)
  return x * x
end

---The score of a log-ratio: the slope of the divergence's generator there.
---@type table<string, fun(ratio: npp.Tensor, settings: table): npp.Tensor>
local DIVERGENCES = {}

function DIVERGENCES.reverse_kl(ratio)
  return ratio
end

function DIVERGENCES.forward_kl(ratio)
  return 1 - (-ratio):exp()
end

function DIVERGENCES.js_divergence(ratio)
  return ratio:log_sigmoid() + math.log(2)
end

function DIVERGENCES.alpha_divergence(ratio, settings)
  local power = settings.f_alpha_divergence_coef - 1
  if math.abs(power) < 1e-6 then
    return ratio
  end
  return ((ratio * power):minimum(MOST_EXPONENT):exp() - 1) / power
end

---@type table<string, fun(pair: npp.Pair, settings: npp.PairSettings): npp.Tensor>
local LOSSES = {}

function LOSSES.sigmoid(pair, settings)
  return -(pair.margin * settings.beta):log_sigmoid()
end

function LOSSES.sigmoid_norm(pair, settings)
  return -(pair.mean_margin * settings.beta):log_sigmoid()
end

function LOSSES.hinge(pair, settings)
  return (1 - pair.margin * settings.beta):relu()
end

function LOSSES.ipo(pair, settings)
  return square(pair.mean_margin - 0.5 / settings.beta)
end

function LOSSES.robust(pair, settings)
  local logit, flipped = pair.margin * settings.beta, settings.label_smoothing
  return ((-logit):log_sigmoid() * flipped - logit:log_sigmoid() * (1 - flipped))
    / (1 - 2 * flipped)
end

function LOSSES.exo_pair(pair, settings)
  local logit, flipped = pair.margin * settings.beta, settings.label_smoothing
  return logit:sigmoid() * (logit:log_sigmoid() - math.log(1 - flipped))
    + (-logit):sigmoid() * ((-logit):log_sigmoid() - math.log(flipped))
end

function LOSSES.udpo(pair, settings)
  local logit, flipped = pair.margin * settings.beta, settings.label_smoothing
  local odds, likelihood = flipped / (1 - flipped), logit:log_sigmoid()
  if odds > 0 then -- log(sigmoid(x) + odds * sigmoid(-x))
    likelihood = likelihood - (logit - math.log(odds)):log_sigmoid()
  end
  return likelihood * -((1 + math.sqrt(odds)) / (1 - math.sqrt(odds)))
end

function LOSSES.discopop(pair, settings)
  local logit = pair.margin * settings.beta
  local share = (logit / settings.discopop_tau):sigmoid()
  return (-logit):exp() * share - logit:log_sigmoid() * (1 - share)
end

function LOSSES.nca_pair(pair, settings)
  local chosen, rejected = pair.chosen * settings.beta, pair.rejected * settings.beta
  return -chosen:log_sigmoid() - ((-chosen):log_sigmoid() + (-rejected):log_sigmoid()) / 2
end

function LOSSES.bco_pair(pair, settings)
  local beta = settings.beta
  return -(pair.chosen * beta):log_sigmoid() - (pair.rejected * -beta):log_sigmoid()
end

function LOSSES.sppo_hard(pair, settings)
  local aim = 0.5 / settings.beta
  return square(pair.chosen - aim) + square(pair.rejected + aim)
end

function LOSSES.apo_zero(pair, settings)
  return (pair.chosen * -settings.beta):sigmoid() + (pair.rejected * settings.beta):sigmoid()
end

function LOSSES.apo_down(pair, settings)
  local beta = settings.beta
  return (pair.chosen * beta):sigmoid() + ((pair.rejected - pair.chosen) * beta):sigmoid()
end

return { DIVERGENCES = DIVERGENCES, LOSSES = LOSSES }
