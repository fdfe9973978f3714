-- Work on all the gradients of a set of tensors at once, on whichever devices they are.
local Graph = require "npp.graph"
local Program = require "npp.program"
local Tensor = require "npp.tensor"
local errors = require "npp.errors"
local ops = require "npp.ops"

---@class npp.Gradients
---@field private tensors npp.Tensor[]
---@field private programs table<string, npp.Program>
---@field private changes? integer `Tensor.changes` when they were compiled
local Gradients = {}
Gradients.__index = Gradients

---@param tensors npp.Tensor[] trainable
---@return npp.Gradients
function Gradients.new(tensors)
  return setmetatable({ tensors = tensors, programs = {} }, Gradients)
end

---@alias npp.DeviceWork fun(tensors: npp.Tensor[], graph: npp.Graph): npp.Tensor?

---@private
---@param record npp.DeviceWork
---@return npp.Program
function Gradients:compile(record)
  local groups, order = {}, {}
  for _, tensor in ipairs(self.tensors) do
    order[#order + 1] = not groups[tensor.device] and tensor.device or nil
    groups[tensor.device] = groups[tensor.device] or {}
    table.insert(groups[tensor.device], tensor)
  end
  local graph <close> = Graph.new(order[1])
  local outputs = {}
  graph:record(function()
    for _, device in ipairs(order) do
      graph:use_device(device)
      outputs[#outputs + 1] = record(groups[device], graph)
    end
  end)
  return graph:compile(outputs)
end

---Runs some work on every device at the same time, to its end even after Ctrl-C. It is recorded
---once under its name, and again when the tensors have changed.
---@param name string
---@param record npp.DeviceWork records the work for one device's tensors; may return a number
---@param feed? table for the feeders of its inputs
---@return number[] results of each device
function Gradients:run(name, record, feed)
  if #self.tensors == 0 then
    return {}
  end
  for _, tensor in ipairs(self.tensors) do
    errors.check(tensor:storage() and tensor.grad, "a tensor was frozen; make a new optimizer")
    tensor:allocate_gradient()
  end
  if self.changes ~= Tensor.changes then
    self:close()
    self.changes = Tensor.changes
  end
  self.programs[name] = self.programs[name] or self:compile(record)
  return Program.totals((self.programs[name]:run({ feed or {} }, { atomic = true })))
end

---@return number norm the L2 norm of them all
function Gradients:norm()
  local total = 0
  local squares = self:run("norm", function(tensors)
    local sum
    for _, tensor in ipairs(tensors) do
      sum = ops.apply("sum_squares", { tensor.grad, sum })
    end
    return sum
  end)
  for _, sum in ipairs(squares) do
    total = total + sum
  end
  return math.sqrt(total)
end

---@param factor number
function Gradients:scale(factor)
  self:run("scale", function(tensors, graph)
    local input = graph:input("factor", "f32", {}, function(feed)
      return feed
    end)
    for _, tensor in ipairs(tensors) do
      ops.apply("binary", { tensor.grad, input }, { fn = "multiply", into = { tensor.grad } })
    end
  end, { factor })
end

function Gradients:clear()
  self:run("clear", function(tensors)
    for _, tensor in ipairs(tensors) do
      ops.apply("fill", {}, { shape = tensor.shape, into = { tensor.grad } })
    end
  end)
end

function Gradients:close()
  for name, program in pairs(self.programs) do
    program:close()
    self.programs[name] = nil
  end
end
Gradients.__close = Gradients.close

return Gradients
