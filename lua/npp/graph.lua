-- Recording: while a graph is current, tensor ops add nodes to it and compute nothing.
local Program = require "npp.program"
local Tensor = require "npp.tensor"
local core = require "npp.core"
local errors = require "npp.errors"
local scope = require "npp.scope"

---Gives an input's bytes; or its numbers, and how many to take of them.
---@alias npp.Feeder fun(micro_batch: table): string|number[], integer?

---What the cost of an attention op depends on.
---@alias npp.AttentionCall { stage: integer, width: integer, spans: npp.Tensor, attrs: table }

---@class npp.Graph
---@field current? npp.Graph on the class: the one being recorded
---@field devices string[] of each stage
---@field trainable npp.Tensor[] those whose gradients its backward pass adds to
---@field differentiated boolean
---@field extents table<string, integer>
---@field inputs table<string, { value: npp.Tensor, feeder: npp.Feeder }>
---@field attentions npp.AttentionCall[]
---@field taps npp.Tap[] what hooks read; they follow a program's own outputs
---@field training? boolean
---@field sketch? string the one device of a graph that is recorded only for its costs. Each
---  `use_device` starts a stage there, and tensors are stood in for, wherever they are.
---@field tensors npp.Tensor[] all that it reads from outside the step, in the order of first use
---@field written table<npp.Tensor, true> those that its ops write into
---@field private places table<string, string> in a replica's step, the twin of each device
---@field observer? npp.Additivity is told each op
---@field private handle npp.core.Graph
---@field private leaves table<npp.Tensor, integer>
local Graph = {}
Graph.__index = Graph

local OP_NUMBERS = {}
for number, name in ipairs(core.ops) do
  OP_NUMBERS[name] = number
end

---Hold it in a `<close>` variable: programs compiled from it stay usable.
---@param device string where the first stage runs
---@param settings? { training?: boolean, extents?: table<string, integer>, sketch?: string,
---  places?: table<string, string> }
---@return npp.Graph
function Graph.new(device, settings)
  settings = settings or {}
  local places = settings.places or {}
  device = settings.sketch or places[device] or device
  local self = setmetatable({
    handle = core.graph(device, settings.training),
    devices = { device },
    training = settings.training,
    sketch = settings.sketch,
    extents = settings.extents or {},
    differentiated = false,
    inputs = {},
    attentions = {},
    taps = {},
    leaves = {},
    tensors = {},
    written = {},
    places = places,
    trainable = {},
  }, Graph)
  for name, capacity in pairs(self.extents) do
    self.handle:extent(name, capacity)
  end
  return self
end

function Graph:__close()
  self.handle:close()
end

---Calls `body` with this graph current.
---@param body function
---@return any ... its results
function Graph:record(body)
  local outer = Graph.current
  local _ <close> = scope.on_exit(function()
    Graph.current = outer
  end)
  Graph.current = self
  return body()
end

---What follows runs on this device. A change of device starts a stage.
---@param device string
function Graph:use_device(device)
  device = self.places[device] or device
  if self.sketch or device ~= self.devices[#self.devices] then
    device = self.sketch or device
    self.handle:stage(device)
    table.insert(self.devices, device)
  end
end

---Starts or ends a run of ops whose results are computed again for the backward pass, not kept.
---@param recompute boolean
function Graph:set_recompute(recompute)
  self.handle:recompute(recompute)
end

---@param tensor npp.Tensor
---@return npp.Tensor copy at which the backward pass ends
function Graph:detached(tensor)
  local copy = self:apply("unary", { tensor }, {})[1]
  self.handle:detach(copy.id)
  copy.needs_gradient = false
  return copy
end

---@private
---@param id integer
---@return npp.Tensor
function Graph:wrap(id)
  local value = { graph = self, id = id, device = self.devices[#self.devices] }
  value.dtype, value.shape, value.needs_gradient = self.handle:describe(id)
  return setmetatable(value, Tensor)
end

---A value that the host supplies to each micro-batch. A name is declared once, however often it is
---asked for, and reaches every device that reads it.
---@param name string
---@param dtype string
---@param shape npp.Shape
---@param feeder npp.Feeder
---@return npp.Tensor
function Graph:input(name, dtype, shape, feeder)
  self.inputs[name] = self.inputs[name]
    or { value = self:wrap(self.handle:input(name, dtype, shape)), feeder = feeder }
  return self.inputs[name].value
end

---@param tensor npp.Tensor
---@param device string
---@return npp.core.Tensor declared like it, but there
local function stand_in(tensor, device)
  local handle = core.tensor(device, tensor.dtype, tensor.shape)
  handle:set_gradient(tensor.grad and core.tensor(device, "f32", tensor.shape))
  return handle
end

---@private
---@param tensor npp.Tensor
---@return integer
function Graph:id_of(tensor)
  if tensor.graph == self then
    return tensor.id
  elseif self.training and tensor.origin then
    errors.raise "no gradient passes through a tensor computed outside the step; compute it inside"
  elseif not self.leaves[tensor] then
    local twin = tensor.twins and tensor.twins[self.places[tensor.device]]
    local handle = (twin or tensor):storage()
    table.insert(self.tensors, tensor)
    self.leaves[tensor] =
      self.handle:tensor(self.sketch and stand_in(tensor, self.sketch) or handle)
    self.trainable[#self.trainable + 1] = tensor.grad and tensor or nil
  end
  return self.leaves[tensor]
end

---@private
---@param tensors npp.Tensor[]
---@return integer[]
function Graph:ids_of(tensors)
  local ids = {}
  for i, tensor in ipairs(tensors) do
    ids[i] = self:id_of(tensor)
  end
  return ids
end

local PLUMBING = { ["@npp/graph.lua"] = true, ["@npp/ops.lua"] = true, ["=[C]"] = true }

---@return string the line that asked for the op
local function where()
  for level = 3, 12 do
    local frame = debug.getinfo(level, "Sl")
    if frame and not PLUMBING[frame.source] and frame.currentline > 0 then
      return frame.short_src .. ":" .. frame.currentline
    end
  end
  return "?"
end

---Records one op; see `ops.apply`.
---@param name string
---@param inputs (npp.Tensor|false|nil)[]
---@param attrs table
---@return npp.Tensor[] results
function Graph:apply(name, inputs, attrs)
  local ids, into = {}, {}
  for i, input in pairs(inputs) do
    if input and not Tensor.is(input) then
      errors.raise("%s: operand %d must be a tensor, not %s", name, i, errors.show(input))
    end
    ids[i] = input and self:id_of(input)
  end
  for i, tensor in ipairs(attrs.into or {}) do
    into[i], self.written[tensor] = tensor:storage(), true
  end
  local number = errors.check(OP_NUMBERS[name], "there is no op " .. name)
  local results = { self.handle:op(number, ids, attrs, into, where()) }
  for i, id in ipairs(results) do
    results[i] = self:wrap(id)
  end
  if name == "attention" then
    local shape = results[1].shape
    local call = { stage = #self.devices, width = shape[#shape], spans = inputs[4], attrs = attrs }
    table.insert(self.attentions, call)
  end
  if self.observer then
    self.observer:observe(name, inputs, attrs, results[1])
  end
  return results
end

---Makes an op's result outlive the run, in a tensor that has no memory yet.
---@param value npp.Tensor
---@return npp.Tensor
function Graph:keep(value)
  return Tensor.wrap(self.handle:keep(value.id), value.device, value.dtype, value.shape)
end

---Derives the backward pass. Nothing can be recorded afterwards.
---@param roots npp.Tensor[]
---@param seeds npp.Tensor[] the gradient with respect to each root
function Graph:differentiate(roots, seeds)
  self.handle:differentiate(self:ids_of(roots), self:ids_of(seeds))
  self.differentiated = true
end

---@param outputs? npp.Tensor[] values that the host reads after each micro-batch
---@param is_unseen? boolean whether hooks are not to read it, as a later program repeats its work
---@return npp.Program
function Graph:compile(outputs, is_unseen)
  local ids, taps = self:ids_of(outputs or {}), is_unseen and {} or { table.unpack(self.taps) }
  for _, tap in ipairs(taps) do
    ids[#ids + 1] = tap.value.id
  end
  return Program.new(self.handle:compile(ids), self, taps)
end

return Graph
