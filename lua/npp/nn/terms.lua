-- What a linear layer computes, with everything that an adapter may add to it:
--   y = gain * (x W' + u B') + rest W' + bias, and a correction in the columns of trainable tokens.
-- It can be cut by output columns, which is how a head goes through a large vocabulary.
local compute = require "npp.compute"
local ops = require "npp.ops"

---@class npp.Terms
---@field compute string
---@field x npp.Tensor [T, in]
---@field weight npp.Tensor [out, in]
---@field threshold? number of outliers, if the weight multiplies by LLM.int8
---@field bias? npp.Tensor [out]
---@field u? npp.Tensor [T, r]: scale * drop(x) A'
---@field B? npp.Tensor [out, r]
---@field gain? npp.Tensor [out]: DoRA's magnitude over its norm
---@field rest? npp.Tensor [T, in]: DoRA scales only drop(x), which is then `x`; the remainder
---@field add_rows? npp.RowAdapters of a sweep's trials, in place of `u` and `B`
---@field ids? integer[] columns from 0; some may be out of range
---@field corrections? npp.Tensor [#ids, T]: what to add to those columns
local Terms = {}
Terms.__index = Terms

---@param a npp.Tensor
---@param b npp.Tensor?
---@param dtype string
---@return npp.Tensor
local function plus(a, b, dtype)
  return b and ops.apply("binary", { a, b }, { fn = "add", dtype = dtype }) or a
end

---@private
---@param added npp.Adaptation
---@param pass npp.Pass
---@param x npp.Tensor the layer's input
---@param unfold? fun(x: npp.Tensor): npp.Tensor
function Terms:add_lora(added, pass, x, unfold)
  local kept, A, B = self.x, added.A.tensor, added.B.tensor
  if added.flipped then
    A, B = B:transpose(), A:transpose()
  end
  local attrs = { compute = self.compute, scale = added.scale }
  local keys = pass:add_dropout(attrs, added.dropout, added.A.name, x.shape[1] --[[@as "tokens"]])
  if keys and (added.magnitude or unfold) then
    kept = ops.apply("dropout", { x, keys }, { dropout = attrs.dropout, salt = attrs.salt })
    kept, keys, attrs.dropout = unfold and unfold(kept) or kept, nil, nil
    if added.magnitude then
      self.x, self.rest = kept, self.x - kept
    end
  end
  self.u, self.B = ops.apply("linear", { kept, A, keys }, attrs), B
  self.gain = added.magnitude and added.magnitude.tensor / added.norm.tensor
  if added.bias then
    local scaled = ops.apply("unary", { added.bias.tensor }, { scale = added.scale })
    self.bias = plus(scaled, self.bias, "f32")
  end
end

---@param layer npp.Linear
---@param x npp.Tensor
---@param unfold? fun(x: npp.Tensor): npp.Tensor gives the windows that a convolution multiplies
---@return npp.Terms
function Terms.of(layer, x, unfold)
  local net = layer.net
  local pass, added = net:current_pass(), net:adaptation(layer)
  local self = setmetatable({
    compute = pass.compute,
    x = unfold and unfold(x) or x,
    weight = net:tensor_of(layer.weight),
    bias = net:tensor_of(layer.bias),
  }, Terms)
  if self.weight.dtype == "int8" then -- to bitsandbytes, 0 means that nothing is an outlier
    self.threshold = net.llm_int8_threshold == 0 and math.huge or net.llm_int8_threshold
  end
  if added and added.rows then
    local old = ops.apply("gather", { self.weight, compute.indices(added.ids) }, { dtype = "f32" })
    local attrs = { compute = pass.compute, dtype = "f32" }
    self.corrections = ops.apply("linear", { x, added.rows.tensor - old }, attrs):transpose()
    self.ids = added.ids
  elseif added and added.add_rows then
    self.add_rows = added.add_rows
  elseif added then
    self:add_lora(added, pass, x, unfold)
  end
  return self
end

---@param first integer an output column, from 0
---@param count integer
---@return npp.Terms those of these columns
function Terms:slice(first, count)
  local part = { compute = self.compute, x = self.x, u = self.u, rest = self.rest }
  for _, name in ipairs { "weight", "B" } do
    part[name] = self[name] and self[name]:gather(compute.range(first, count))
  end
  for _, name in ipairs { "bias", "gain" } do
    part[name] = self[name] and self[name]:columns(first + 1, count)
  end
  local ids = {}
  for i, id in ipairs(self.ids or {}) do
    ids[i] = id - first
    if id >= first and id < first + count then
      part.ids, part.corrections = ids, self.corrections
    end
  end
  return setmetatable(part, Terms)
end

---@param dtype string
---@param residual? npp.Tensor is added
---@return npp.Tensor y
function Terms:sum(dtype, residual)
  if self.corrections then
    local shape = { self.weight.shape[1], self.x.shape[1] }
    local operands = { self.corrections, compute.indices(self.ids) }
    residual =
      plus(ops.apply("scatter_add", operands, { shape = shape }):transpose(), residual, dtype)
  end
  residual = self.add_rows and self.add_rows(self.x, dtype, residual) or residual
  local attrs = { compute = self.compute, dtype = dtype, threshold = self.threshold }
  if not self.gain then
    local operands = { self.x, self.weight, nil, self.u, self.B, self.bias, residual }
    return (ops.apply("linear", operands, attrs))
  end
  local y = ops.apply("linear", { self.x, self.weight, nil, self.u, self.B }, attrs)
  y = plus(ops.apply("binary", { y, self.gain }, { fn = "multiply" }), residual, dtype)
  if self.rest then
    return (ops.apply("linear", { self.rest, self.weight, [6] = self.bias, [7] = y }, attrs))
  end
  return plus(y, self.bias, dtype)
end

return Terms
