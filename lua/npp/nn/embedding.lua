-- A table of rows that are looked up by id, with or without an adapter.
local ops = require "npp.ops"

---@class npp.Embedding: npp.Module
---@field weight npp.Parameter
---@field padding_idx? integer as in torch, looking this row up gives it no gradient
---@overload fun(ids: npp.Tensor, residual?: npp.Tensor): npp.Tensor
local Embedding = { kind = "embedding" }
Embedding.__index = Embedding

---An input of the step with other numbers in it.
---@param ids npp.Tensor one of the step's inputs
---@param purpose string tells it from the others that are made from `ids`
---@param change fun(id: integer): integer
---@return npp.Tensor
local function mapped(ids, purpose, change)
  local graph, list = assert(ids.graph), {}
  for name, input in pairs(graph.inputs) do
    if input.value == ids then
      return graph:input(name .. " " .. purpose, "i32", ids.shape, function(micro_batch)
        local values, count = input.feeder(micro_batch)
        for i = 1, count or #values do
          list[i] = change(values[i])
        end
        return list, count or #values
      end)
    end
  end
  error "an embedding that learns needs ids that are an input of the step"
end

---@private
---@param rows npp.Tensor
---@param ids npp.Tensor
---@param addend npp.Tensor?
---@param name? string of `row_of`
---@param row_of? fun(id: integer): integer -1 for zeros; default: the id
---@return npp.Tensor f32
function Embedding:look_up(rows, ids, addend, name, row_of)
  local purpose = ("as %s of %s"):format(name or "rows", self.path)
  local operands = { rows, row_of and mapped(ids, purpose, row_of) or ids, addend }
  if self.padding_idx and (rows.grad or rows.needs_gradient) then
    operands[4] = mapped(ids, purpose .. " that learn", function(id)
      return id == self.padding_idx and -1 or row_of and row_of(id) or id
    end)
  end
  return (ops.apply("gather", operands, { dtype = "f32" }))
end

---@param ids npp.Tensor
---@param residual? npp.Tensor added to the result
---@return npp.Tensor f32
function Embedding:__call(ids, residual)
  local weight, added = assert(self.net:tensor_of(self.weight)), self.net:adaptation(self)
  if not added then
    return self:look_up(weight, ids, residual)
  elseif added.rows then
    local slots = {}
    for slot, id in ipairs(added.ids) do
      slots[id] = slot - 1
    end
    local others = self:look_up(weight, ids, residual, "kept rows", function(id)
      return slots[id] and -1 or id
    end)
    return self:look_up(added.rows.tensor, ids, others, "slots", function(id)
      return slots[id] or -1
    end)
  end
  local base = self:look_up(weight, ids, not added.magnitude and residual or nil)
  local low = self:look_up(added.A.tensor:transpose(), ids)
  local attrs = { compute = self.net:current_pass().compute, scale = added.scale }
  local y = ops.apply("linear", { low, added.B.tensor, [7] = base }, attrs)
  if not added.magnitude then
    return y
  end
  y = y * (added.magnitude.tensor / added.norm.tensor)
  return residual and y + residual or y
end

---@return string
function Embedding:__tostring()
  return ("%s: embedding %s"):format(self.path, self.weight.tensor:type())
end

return Embedding
