-- The layers on grids. A convolution is a linear layer on its windows, so it runs on the same
-- products, and an adapter treats it as one. Convolutions are never quantized, as in transformers.
local Linear = require "npp.nn.linear"
local Terms = require "npp.nn.terms"
local ops = require "npp.ops"

local conv = {}

---@class npp.Module
---@field kernel? integer[] the last sizes of its weight in a checkpoint, if it is a convolution

---@class npp.Conv: npp.Linear
---@field windows npp.Windows
---@field grid npp.Grid of its result
---@field standardize? number
local Conv = setmetatable({}, { __index = Linear })
Conv.__index, Conv.__tostring = Conv, Linear.__tostring

---@param x npp.Tensor
---@param settings? npp.LinearCall
---@return npp.Tensor
function Conv:__call(x, settings)
  local pass, residual = self.net:current_pass(), settings and settings.residual
  local terms = Terms.of(self, pass:narrow(x), function(points)
    return self.windows:unfold(points)
  end)
  if self.standardize then
    local attrs = { center = true, epsilon = self.standardize, dtype = pass.compute }
    terms.weight = ops.apply("norm", { terms.weight }, attrs)
  end
  local dtype = residual and residual.dtype or settings and settings.dtype or pass.compute
  return terms:sum(dtype, residual)
end

---Has a linear layer stand for a convolution in files and for adapters.
---@param linear npp.Linear
---@param kernel integer[]
function conv.store_as(linear, kernel)
  local channels = linear.in_features // (kernel[1] * (kernel[2] or 1))
  linear.kernel, linear.weight.quantizable = kernel, false
  linear.weight.dims = { linear.out_features, channels, table.unpack(kernel) }
end

---@param grid npp.Grid
---@param windows npp.Windows
---@return integer[]
local function stored_kernel(grid, windows)
  return grid.is_line and { windows.kernel[2] } or windows.kernel
end

---@class npp.ConvSettings: npp.WindowSettings
---@field bias? boolean
---@field standardize? number the epsilon with which each output's weights are standardized

---Declares torch's Conv1d on a signal, or its Conv2d on an image.
---@param unit npp.Unit
---@param name string
---@param grid npp.Grid of its input
---@param inputs integer channels
---@param outputs integer
---@param settings npp.ConvSettings
---@return npp.Conv
function conv.new(unit, name, grid, inputs, outputs, settings)
  local windows = grid:windows(settings)
  local self = unit:linear(name, inputs * windows:taps(), outputs, { bias = settings.bias })
  ---@cast self npp.Conv
  conv.store_as(self, stored_kernel(grid, windows))
  self.windows, self.grid, self.standardize = windows, windows.output, settings.standardize
  self.kind = settings.standardize and "conv" or "linear" -- PEFT has no LoRA for the former
  return setmetatable(self, Conv)
end

local Transposed = { kind = "conv" }
Transposed.__index = Transposed

function Transposed:__call(x)
  local net = self.net
  local pass, bias = net:current_pass(), net:tensor_of(self.bias)
  local operands = { pass:narrow(x), net:tensor_of(self.weight) }
  local windows = ops.apply("linear_dx", operands, { compute = pass.compute, dtype = "f32" })
  local y = self.windows:fold(windows)
  return bias and y + bias or y
end

function Transposed:__tostring()
  return ("%s: transposed convolution"):format(self.path)
end

---Declares torch's ConvTranspose1d or ConvTranspose2d. Its result is f32.
---@param unit npp.Unit
---@param name string
---@param grid npp.Grid of its input
---@param inputs integer channels
---@param outputs integer
---@param settings npp.ConvSettings
---@return npp.Module|{ grid: npp.Grid }|fun(x: npp.Tensor): npp.Tensor
function conv.transposed(unit, name, grid, inputs, outputs, settings)
  local windows = grid:spread(settings)
  local self =
    unit:add(name, setmetatable({ windows = windows, grid = windows.input }, Transposed), {
      weight = { inputs, outputs * windows:taps() },
      bias = settings.bias and { outputs } or nil,
    })
  self.weight.dims = { inputs, outputs, table.unpack(stored_kernel(grid, windows)) }
  return self
end

local GroupNorm = { kind = "norm" }
GroupNorm.__index = GroupNorm

function GroupNorm:__call(x, dtype)
  local net = self.net
  local operands = { x, self.points:grids(), net:tensor_of(self.weight), net:tensor_of(self.bias) }
  local attrs = { groups = self.groups, epsilon = self.epsilon }
  attrs.dtype = dtype or net:current_pass().compute
  return (ops.apply("group_norm", operands, attrs))
end

function GroupNorm:__tostring()
  return ("%s: group norm"):format(self.path)
end

---@param unit npp.Unit
---@param name string
---@param grid npp.Grid
---@param channels integer
---@param groups integer
---@param epsilon number
---@return npp.Norm
function conv.group_norm(unit, name, grid, channels, groups, epsilon)
  local fields = { points = grid:windows { kernel = 1 }, groups = groups, epsilon = epsilon }
  local shapes = { weight = { channels }, bias = { channels } }
  return unit:add(name, setmetatable(fields, GroupNorm), shapes)
end

return conv
