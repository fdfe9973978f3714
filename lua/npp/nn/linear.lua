-- A linear layer: float or quantized, with or without an adapter. Its family cannot tell which.
local ops = require "npp.ops"

---@class npp.Linear: npp.Module
---@field in_features integer
---@field out_features integer
---@field weight npp.Parameter
---@field bias? npp.Parameter
---@field dropout? number on its output, before the residual is added
---@field lora? { A: npp.Parameter, B: npp.Parameter, scale: number, dropout: number }
---@field is_head? boolean
---@overload fun(x: npp.Tensor, settings?: npp.LinearCall): npp.Tensor
local Linear = { kind = "linear" }
Linear.__index = Linear

---@class npp.LinearCall
---@field residual? npp.Tensor added to the result, which then has its type
---@field dtype? string of the result; default: the compute type

---@param x npp.Tensor
---@param settings? npp.LinearCall
---@return npp.Tensor
function Linear:__call(x, settings)
  local pass, residual = self.net:current_pass(), settings and settings.residual
  local dtype = residual and residual.dtype or settings and settings.dtype or pass.compute
  local extent = x.shape[1] --[[@as "tokens"|"targets"]]
  x = pass:narrow(x)

  local operands = { x, self.weight.tensor, [6] = self.bias and self.bias.tensor }
  if self.lora then -- the op adds the product of these two factors to its own
    local attrs = { compute = pass.compute, scale = self.lora.scale }
    local keys = pass:add_dropout(attrs, self.lora.dropout, self.lora.A.name, extent)
    operands[4] = ops.apply("linear", { x, self.lora.A.tensor, keys }, attrs)
    operands[5] = self.lora.B.tensor
  end

  local drop = { dtype = dtype }
  local keys = pass:add_dropout(drop, self.dropout, self.path, extent)
  if keys then
    local y = ops.apply("linear", operands, { compute = pass.compute })
    return (ops.apply("dropout", { y, keys, residual }, drop))
  end
  operands[7] = residual
  return (ops.apply("linear", operands, { compute = pass.compute, dtype = dtype }))
end

---The log-probability of one id for each row of `x`, under the softmax of this layer's output.
---@param x npp.Tensor
---@param ids npp.Tensor
---@return npp.Tensor f32
function Linear:logprobs(x, ids)
  if self.lora or self.weight.grad or self.bias and self.bias.grad then
    -- The fused op gives the input's gradient alone, so a head that learns needs its logits.
    return (ops.apply("pick_logits", { self(x, { dtype = "f32" }), ids }))
  end
  local pass = self.net:current_pass()
  local operands = { pass:narrow(x), self.weight.tensor, self.bias and self.bias.tensor, ids }
  return (ops.apply("token_logprobs", operands, { compute = pass.compute }))
end

---@return string
function Linear:__tostring()
  local notes = { self.weight.dtype }
  notes[#notes + 1] = self.bias and "bias"
  notes[#notes + 1] = self.lora and "LoRA rank " .. self.lora.A.shape[1]
  local sizes = ("%d -> %d"):format(self.in_features, self.out_features)
  return ("%s: linear %s (%s)"):format(self.path, sizes, table.concat(notes, ", "))
end

return Linear
