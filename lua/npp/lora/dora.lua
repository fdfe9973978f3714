-- DoRA's norms, of each output's weights in W + scale * B A. No gradient passes through them, so
-- they are computed once before a run, whatever its micro-batches. The merged matrix is not formed:
--   |W + s B A|^2 = |W|^2 + 2 s B . (W A') + s^2 B . (B A A')
local Graph = require "npp.graph"
local Tensor = require "npp.tensor"
local ops = require "npp.ops"

local dora = {}

local COLUMNS_AT_ONCE = 64

---@param weight npp.Tensor [tokens, width]
---@return npp.Tensor [width]
local function column_squares(weight)
  local width, squares =
    weight.shape[2], --[[@as integer]]
    nil
  for first = 0, width - 1, COLUMNS_AT_ONCE do
    local columns = weight:columns(first + 1, math.min(COLUMNS_AT_ONCE, width - first))
    local part = ops.apply("row_squares", { columns:transpose() })
    squares = ops.apply("columns_back", { part, squares }, { offset = first, shape = { width } })
  end
  return assert(squares)
end

---Records the squares of the norms.
---@param module npp.Module an embedding's outputs are its weight's columns
---@param weight npp.Tensor
---@param A npp.Tensor [r, in]
---@param B npp.Tensor [out, r]
---@param scale number
---@param compute string the type of the product with the weight
---@return npp.Tensor f32 [out]
function dora.squares(module, weight, A, B, scale, compute)
  local is_linear, Bt = module.kind == "linear", B:transpose()
  local gram = ops.apply("linear", { A, A }, { scale = scale * scale })
  local attrs = { compute = compute, scale = 2 * scale }
  local cross = ops.apply(is_linear and "linear" or "linear_dx", { A, weight }, attrs)
  local own = is_linear and ops.apply("row_squares", { weight }) or column_squares(weight)
  return own + ((cross + gram:matmul(Bt)) * Bt):sum(1)
end

---@param model npp.Model
---@param adapter npp.Adapter
---@param modules npp.Module[]
---@return npp.Program
local function compile(model, adapter, modules)
  local graph <close> = Graph.new(modules[1].unit.device)
  graph:record(function()
    for _, module in ipairs(modules) do
      graph:use_device(module.unit.device)
      local added, weight =
        adapter.layers[module], adapter.copies[module.weight] or assert(module.weight)
      local A, B = added.A.tensor, added.B.tensor
      if added.flipped then
        A, B = B:transpose(), A:transpose()
      end
      local squares = dora.squares(module, weight.tensor, A, B, added.scale, model.dtype)
      ops.apply("unary", { squares }, { fn = "sqrt", into = { added.norm.tensor } })
    end
  end)
  return graph:compile()
end

---@param adapter npp.Adapter
function dora.close(adapter)
  if adapter.norms then
    adapter.norms.program:close()
  end
  adapter.norms = nil
end

---@param model npp.Model
---@param adapter npp.Adapter?
---@return npp.Program? program that writes its norms; nil if it has none
function dora.program(model, adapter)
  if not adapter or not adapter.config.use_dora then
    return nil
  end
  local version = model.version + Tensor.changes
  if not adapter.norms or adapter.norms.version ~= version then
    dora.close(adapter)
    adapter.norms = { version = version, program = compile(model, adapter, adapter.modules) }
  end
  return adapter.norms.program
end

---@param model npp.Model whose weights have been read
---@param adapter npp.Adapter?
function dora.update(model, adapter)
  local program = dora.program(model, adapter)
  if program then
    program:run()
  end
end

---Updates the active adapter's norms in one unit, for which only that unit's weights are needed.
---@param model npp.Model
---@param unit npp.Unit
function dora.update_unit(model, unit)
  local adapter, modules = model.adapter, {}
  for _, module in ipairs(adapter and adapter.config.use_dora and adapter.modules or {}) do
    modules[#modules + 1] = module.unit == unit and module or nil
  end
  if adapter and #modules > 0 then
    local program <close> = compile(model, adapter, modules)
    program:run()
  end
end

return dora
