-- The layers of experts. Each multiplies only the slots that were routed to it.
--
-- They have the two forms that transformers has: a linear layer for each expert, or one stack of
-- all the experts' matrices. Either may be quantized, offloaded, adapted or trained.
local activations = require "npp.nn.activations"
local errors = require "npp.errors"
local ops = require "npp.ops"

local experts = {}

---@class npp.Module
---@field experts? integer how many experts' matrices it holds
---@field usage? number the share of the tokens that each of those gets, on average
---@field former_names? string[] of the linear layers that it was until transformers 5

---A layer of one expert, or of all.
---@class npp.ExpertLayer: npp.Module
---@field first_expert integer from 0
---@field experts integer
---@field tell_hooks? function set while a step is recorded, if a hook reads it

---@param B npp.Tensor an adapter's, as PEFT has it: [outputs, r * experts]
---@param count integer of experts
---@return npp.Tensor [experts * outputs, r]
function experts.stacked_B(B, count)
  if count == 1 then
    return B
  end
  local outputs, r = B.shape[1], B.shape[2] // count
  return B:reshape({ outputs * r, count }):transpose():reshape { count * outputs, r }
end

---Each layer adds its slots to one result, in place; so do the adapters of one rank.
---@param layers npp.ExpertLayer[]
---@param x npp.Tensor [tokens, k, inputs]
---@param routes npp.Routes
---@param dtype? string of the result; default: the compute type
---@return npp.Tensor [tokens, k, outputs]
local function multiply(layers, x, routes, dtype)
  local net, low, y = layers[1].net, {}, nil
  local function constants(layer, scale)
    local attrs = { compute = routes.pass.compute, scale = scale }
    attrs.offset, attrs.groups = layer.first_expert, layer.experts
    return attrs
  end
  for _, layer in ipairs(layers) do
    local added = net:adaptation(layer)
    if added then
      local attrs, rank = constants(layer, added.scale), added.A.shape[1]
      local keys = routes:add_dropout(attrs, added.dropout, added.A.name)
      local operands = { x, added.A.tensor, keys, [7] = low[rank], [8] = routes.starts }
      low[rank] = ops.apply("linear", operands, attrs)
    end
  end
  for _, layer in ipairs(layers) do
    local added, bias = net:adaptation(layer), net:tensor_of(layer.bias)
    local u, B =
      added and low[added.A.shape[1]], added and experts.stacked_B(added.B.tensor, layer.experts)
    if added and added.bias then
      local own = added.bias.tensor * added.scale
      bias = bias and own + bias or own
    end
    local operands = { x, net:tensor_of(layer.weight), nil, u, B, bias, y, routes.starts }
    local attrs = constants(layer)
    attrs.dtype = dtype
    y = ops.apply("linear", operands, attrs)
  end
  for _, layer in ipairs(layers) do
    if layer.tell_hooks then
      layer.tell_hooks(x, y, routes.starts)
    end
  end
  return assert(y)
end

---@alias npp.Experts fun(x: npp.Tensor, routes: npp.Routes): npp.Tensor
---  from [tokens, width] to [tokens, k, width], which `routes:combine` takes

local MOST_EXPERTS = 1 << 15 -- in a model: each costs memory before any weight is looked for

---@param net npp.Net
---@param count integer of one layer
local function count_experts(net, count)
  net.expert_count = (net.expert_count or 0) + count
  if net.expert_count > MOST_EXPERTS then
    errors.raise("its layers are past the limit of %d experts in all", MOST_EXPERTS)
  end
end

---@class npp.SeparateExperts
---@field count integer
---@field k integer how many a token has
---@field width integer
---@field inner integer
---@field names string[] of an expert's two layers
---@field activation string
---@field bias? boolean
---@field dropout? number after the activation
---@field is_wide? boolean whether their output may be too large for f16

---Experts of two linear layers each, named NAME.expert_0 and so on.
---@param unit npp.Unit
---@param name string
---@param settings npp.SeparateExperts
---@return npp.Experts
function experts.separate(unit, name, settings)
  count_experts(unit.net, settings.count)
  local sizes, layers = { settings.width, settings.inner, settings.width }, { {}, {} }
  for expert = 0, settings.count - 1 do
    for i, list in ipairs(layers) do
      local path = ("%s.expert_%d.%s"):format(name, expert, settings.names[i])
      ---@type table
      local layer = unit:linear(path, sizes[i], sizes[i + 1], { bias = settings.bias })
      layer.first_expert, layer.experts, layer.usage = expert, 1, settings.k / settings.count
      list[expert + 1] = layer
    end
  end
  return function(x, routes)
    x = activations.apply(settings.activation, multiply(layers[1], routes:send(x), routes))
    x = routes:dropout(x, settings.dropout, unit:path(name))
    return multiply(layers[2], x, routes, settings.is_wide and x.dtype == "f16" and "f32" or nil)
  end
end

local Stack = { kind = "stack" }
Stack.__index = Stack

function Stack:__tostring()
  local sizes = ("%d -> %d"):format(self.in_features, self.out_features)
  return ("%s: %d experts %s (%s)"):format(self.path, self.experts, sizes, self.weight.dtype)
end

local QUANT_BLOCK = 64 -- no block of 4-bit codes may straddle two experts

---@class npp.StackedExperts
---@field count integer
---@field k integer how many a token has
---@field width integer
---@field inner integer
---@field activation string
---@field stored string what checkpoints that have a matrix for each expert call NAME
---@field names string[] and what they call its gate, up and down projections

---@param unit npp.Unit
---@param name string
---@param settings npp.StackedExperts
---@param sizes integer[] inputs and outputs
---@param names string[] of the matrices that each expert has in it
---@return npp.ExpertLayer
local function stack(unit, name, settings, sizes, names)
  local count, inputs, outputs = settings.count, table.unpack(sizes)
  local fields = { first_expert = 0, experts = count, in_features = inputs, out_features = outputs }
  fields.former_names, fields.usage = names, settings.k / count
  local layer =
    unit:add(name, setmetatable(fields, Stack), { weight = { count * outputs, inputs } })
  local weight = layer.weight
  weight.name, weight.layers, weight.pieces = layer.path, count, {}
  weight.quantizable = outputs // #names * inputs % QUANT_BLOCK == 0
  for expert = 0, count - 1 do
    for _, part in ipairs(names) do
      table.insert(
        weight.pieces,
        unit:path(("%s.%d.%s.weight"):format(settings.stored, expert, part))
      )
    end
  end
  return layer
end

---Gated experts, in the two stacks NAME.gate_up_proj and NAME.down_proj.
---@param unit npp.Unit
---@param name string
---@param settings npp.StackedExperts
---@return npp.Experts
function experts.stacked(unit, name, settings)
  count_experts(unit.net, settings.count)
  local width, inner, names = settings.width, settings.inner, settings.names
  local gate_up = stack(
    unit,
    name .. ".gate_up_proj",
    settings,
    { width, 2 * inner },
    { names[1], names[2] }
  )
  local down = stack(unit, name .. ".down_proj", settings, { inner, width }, { names[3] })
  return function(x, routes)
    x = multiply({ gate_up }, routes:send(x), routes)
    x = activations.apply(settings.activation, x:columns(1, inner), x:columns(inner + 1, inner))
    return multiply({ down }, x, routes)
  end
end

return experts
