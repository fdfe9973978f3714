-- Dynamic loss scaling, which keeps small gradients from vanishing in f16. As torch's GradScaler.

---@class npp.LossScale
---@field value number a power of two, so that scaling is exact
---@field clean_steps integer
local LossScale = {}
LossScale.__index = LossScale

local FIRST, GROWTH_INTERVAL = 65536, 2000

---@return npp.LossScale
function LossScale.new()
  return setmetatable({ value = FIRST, clean_steps = 0 }, LossScale)
end

---Runs a backward pass under the scale. Outside it the gradients are unscaled, so an optimizer sees
---an overflow as any gradient that is not finite, and skips the update on all stages.
---@param gradients npp.Gradients
---@param run fun(scale: number)
function LossScale:around(gradients, run)
  local scale = self.value
  gradients:scale(scale)
  run(scale)
  gradients:scale(1 / scale)
  self.clean_steps = gradients:norm() < math.huge and self.clean_steps + 1 or 0
  if self.clean_steps == 0 then
    self.value = math.max(scale / 2, 1)
  elseif self.clean_steps % GROWTH_INTERVAL == 0 then
    self.value = scale * 2
  end
end

return LossScale
