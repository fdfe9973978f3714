-- A linear layer: float or quantized, with or without an adapter. Its family cannot tell which.
local Terms = require "npp.nn.terms"
local ops = require "npp.ops"

---@class npp.Linear: npp.Module
---@field in_features integer
---@field out_features integer
---@field weight npp.Parameter
---@field bias? npp.Parameter
---@field dropout? number on its output, before the residual is added
---@field is_wide? boolean that output may be too large for f16, and has the type of the result
---@field softcap? number c of a head, whose logits are then c * tanh(y / c)
---@field chunk_words integer how many columns of logits a head that learns holds at once
---@overload fun(x: npp.Tensor, settings?: npp.LinearCall): npp.Tensor
local Linear = { kind = "linear", chunk_words = 4096 }
Linear.__index = Linear

---@class npp.LinearCall
---@field residual? npp.Tensor added to the result, which then has its type
---@field dtype? string of the result; default: the compute type

---@private
---@param y npp.Tensor
---@return npp.Tensor
function Linear:capped(y)
  local cap = self.softcap
  return cap and ops.apply("unary", { y }, { fn = "tanh", scale = 1 / cap }) * cap or y
end

---@param x npp.Tensor
---@param settings? npp.LinearCall
---@return npp.Tensor
function Linear:__call(x, settings)
  local pass, residual = self.net:current_pass(), settings and settings.residual
  local dtype = residual and residual.dtype or settings and settings.dtype or pass.compute
  local terms = Terms.of(self, pass:narrow(x))
  local drop = { dtype = dtype }
  local keys = pass:add_dropout(drop, self.dropout, self.path, x.shape[1] --[[@as "tokens"]])
  if keys then
    return (
      ops.apply(
        "dropout",
        { terms:sum(self.is_wide and dtype or pass.compute), keys, residual },
        drop
      )
    )
  end
  return self:capped(terms:sum(dtype, residual))
end

---@param x npp.Tensor?
---@param temperature number?
---@return npp.Tensor?
local function cooled(x, temperature)
  return x and temperature and ops.apply("unary", { x }, { scale = 1 / temperature }) or x
end

---Goes through the vocabulary in chunks. Each chunk's logits give way to two numbers for each
---token, and are computed again for the backward pass.
---@private
---@param x npp.Tensor
---@param ids npp.Tensor
---@param temperature? number
---@return npp.Tensor
function Linear:chunked_logprobs(x, ids, temperature)
  local graph, words = self.net:current_pass().graph, self.out_features
  local terms = Terms.of(self, x:cast "f32") -- so that the chunks' gradients add up in f32
  local is_cut, chosen, total = words > self.chunk_words, nil, nil
  for first = 0, words - 1, self.chunk_words do
    graph:set_recompute(is_cut)
    local part = is_cut and terms:slice(first, math.min(self.chunk_words, words - first)) or terms
    local logits = cooled(self:capped(part:sum "f32"), temperature)
    local pair = ops.apply("pick_logits", { logits, ids }, { offset = first })
    graph:set_recompute(false)
    local logit, lse = pair:columns(1, 1), pair:columns(2, 1)
    chosen = chosen and chosen + logit or logit
    total = total and total - (total - lse):log_sigmoid() or lse -- log(exp(total) + exp(lse))
  end
  return (chosen - total):reshape { x.shape[1] }
end

---The log-probability of one id for each row of `x`, under the softmax of this layer's output. Its
---memory does not grow with the rows times the outputs.
---@param x npp.Tensor
---@param ids npp.Tensor
---@param temperature? number divides the logits
---@return npp.Tensor f32
function Linear:logprobs(x, ids, temperature)
  local net = self.net
  local pass, weight, bias =
    net:current_pass(), net:tensor_of(self.weight), net:tensor_of(self.bias)
  local learns = pass.graph.training and (assert(weight).grad or bias and bias.grad)
  if learns or net:adaptation(self) then -- the fused op gives the input's gradient alone
    return self:chunked_logprobs(x, ids, temperature)
  end
  local operands =
    { pass:narrow(cooled(x, temperature) or x), weight, cooled(bias, temperature), ids }
  local softcap = self.softcap and self.softcap / (temperature or 1)
  return (ops.apply("token_logprobs", operands, { compute = pass.compute, softcap = softcap }))
end

---@return string
function Linear:__tostring()
  local notes, added = { self.weight.dtype }, self.net:adaptation(self)
  notes[#notes + 1] = self.bias and "bias"
  if added and added.A then
    notes[#notes + 1] = (added.magnitude and "DoRA" or "LoRA") .. " rank " .. added.A.shape[1]
  end
  local sizes = ("%d -> %d"):format(self.in_features, self.out_features)
  return ("%s: linear %s (%s)"):format(self.path, sizes, table.concat(notes, ", "))
end

return Linear
