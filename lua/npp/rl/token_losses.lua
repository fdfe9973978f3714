-- GRPO's losses of a token, by TRL's names for `loss_type`, and how each is averaged.

---What they are computed from. The tensors have an item for each target.
---@class npp.TokenTerms
---@field output npp.Output
---@field logprobs npp.Tensor
---@field change npp.Tensor those, less the ones that the token was sampled with
---@field ratio npp.Tensor the importance weight, of the token or of its sequence
---@field advantage npp.Tensor
---@field is_good npp.Tensor 1 where that is not negative, and else 0

---@alias npp.TokenLoss fun(terms: npp.TokenTerms, settings: table): npp.Tensor, npp.Tensor?
---  the second result is 1 where the ratio was clipped

---@param terms npp.TokenTerms
---@param good number
---@param bad number
---@return npp.Tensor one of them, by the advantage's sign
local function by_sign(terms, good, bad)
  return terms.is_good * (good - bad) + bad
end

---@type npp.TokenLoss
local function clipped(terms, settings)
  local low, high, advantage = 1 - settings.epsilon, 1 + settings.epsilon_high, terms.advantage
  local ratio = settings.delta and terms.ratio:minimum(settings.delta) or terms.ratio
  local free, held = ratio * advantage, terms.ratio:maximum(low):minimum(high) * advantage
  return -free:minimum(held), held:less(free)
end

---@type npp.TokenLoss
local function cispo(terms, settings)
  return -terms.ratio:minimum(settings.epsilon_high):detach() * terms.advantage * terms.logprobs
end

---@type npp.TokenLoss
local function sapo(terms, settings)
  local sharpness = by_sign(terms, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
  return ((terms.ratio - 1) * sharpness):sigmoid() * -4 / sharpness * terms.advantage
end

---@type npp.TokenLoss
local function vespo(terms, settings)
  local output = terms.output
  local total = output:row_sums(terms.change:detach():maximum(-20):minimum(20))
  local log_weight = output:spread(total:maximum(math.log(1e-8)):minimum(20))
  local power = by_sign(terms, settings.vespo_k_pos, settings.vespo_k_neg)
  local decay = by_sign(terms, settings.vespo_lambda_pos, settings.vespo_lambda_neg):maximum(1e-4)
  local gain = (decay * (1 - log_weight:exp()) + power * log_weight):exp()
  return -gain * terms.advantage * terms.logprobs
end

---The counts that a row's summed loss may be divided by, before the mean over the step's rows.
---@class npp.TokenCounts
---@field row integer its own tokens
---@field step number the mean of the step's rows
---@field rollout number the mean of the rollout's
---@field most integer `max_completion_length`
---@field one 1

---@type table<string, { loss: npp.TokenLoss, divisor: string }> the divisor is one of those counts
return {
  grpo = { loss = clipped, divisor = "row" },
  bnpo = { loss = clipped, divisor = "step" },
  dapo = { loss = clipped, divisor = "rollout" },
  dr_grpo = { loss = clipped, divisor = "most" },
  luspo = { loss = clipped, divisor = "one" },
  cispo = { loss = cispo, divisor = "rollout" },
  sapo = { loss = sapo, divisor = "row" },
  vespo = { loss = vespo, divisor = "rollout" },
}
