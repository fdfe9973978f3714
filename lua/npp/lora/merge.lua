-- A model's weights with its active adapter folded in.
local compute = require "npp.compute"
local dora = require "npp.lora.dora"
local errors = require "npp.errors"
local experts = require "npp.nn.experts"
local ops = require "npp.ops"
local scope = require "npp.scope"

local merge = {}

---@param model npp.Model
---@param parameter npp.Parameter of the base
---@return npp.Adaptation? what the active adapter adds to it
---@return npp.Module?
local function find(model, parameter)
  for module, added in pairs(model.adapter and model.adapter.layers or {}) do
    if module.weight == parameter or module.bias == parameter and added.bias then
      return added, module
    end
  end
end

---@param model npp.Model
---@param parameter npp.Parameter of the base
---@return npp.Parameter? other that has the values to start from, if its own tensor does not
local function source_of(model, parameter)
  local copy = model.adapter and model.adapter.copies[parameter]
  return copy and (copy.tied or copy) or parameter:is_mirror() and parameter.tied or nil
end

---@param model npp.Model
---@param parameter npp.Parameter of the base
---@return boolean whether `merged` gives other values than its own
function merge.changes(model, parameter)
  return source_of(model, parameter) ~= nil or find(model, parameter) ~= nil
end

---@param model npp.Model
---@param module? npp.Module default: the head
---@return boolean whether its merged weight will still be the merged embedding
function merge.stays_tied(model, module)
  local head, embedding = assert((module or model.net.head).weight), model.net.embedding.weight
  local ours, theirs = find(model, head), find(model, embedding)
  local is_same_change = not ours and not theirs
    or ours and ours.rows and ours.rows.tied
    or ours
      and ours.A
      and ours.A.tied
      and not ours.magnitude
      and ours.scale == assert(theirs).scale
  local is_same_start = (source_of(model, head) or head.tied)
    == (source_of(model, embedding) or embedding)
  return is_same_start and is_same_change and true or false
end

---Raises if the active adapter computes something that the model's weights have no place for.
---@param model npp.Model
function merge.check_mergeable(model)
  for _, module in ipairs(model.adapter and model.adapter.modules or {}) do
    if model.adapter.layers[module].bias and not module.bias then
      errors.raise("an adapter with lora_bias cannot be merged: '%s' has no bias", module.path)
    end
  end
end

---@param weight npp.Tensor
---@param rows npp.Tensor
---@param ids integer[]
---@return npp.Tensor
local function with_rows(weight, rows, ids)
  local kept, slots = {}, {}
  for row = 1, weight.shape[1] --[[@as integer]] do
    kept[row], slots[row] = row - 1, -1
  end
  for slot, id in ipairs(ids) do
    kept[id + 1], slots[id + 1] = -1, slot - 1
  end
  local others = weight:gather(compute.indices(kept))
  return (ops.apply("gather", { rows, compute.indices(slots), others }))
end

---@param module npp.Module
---@param added npp.Adaptation
---@param weight npp.Tensor
---@param own table<string, npp.Tensor> the adaptation's parameters
---@return npp.Tensor
local function with_lora(module, added, weight, own)
  local A, B, is_linear = own.A, own.B, module.kind == "linear"
  if module.kind == "stack" then -- the rows of each expert's B meet its own A
    local starts, attrs = {}, { scale = added.scale, groups = module.experts }
    for expert = 0, module.experts do
      starts[expert + 1] = expert * B.shape[1]
    end
    local operands =
      { experts.stacked_B(B, module.experts), A, nil, weight, compute.indices(starts) }
    return (ops.apply("linear_dx", operands, attrs))
  elseif added.flipped then
    A, B = B:transpose(), A:transpose()
  end
  local operands = is_linear and { B, A } or { A:transpose(), B:transpose() }
  operands[4] = weight
  local sum = ops.apply("linear_dx", operands, { scale = added.scale })
  if not own.magnitude then
    return sum
  end
  local squares = dora.squares(module, weight, A, B, added.scale, "f32")
  local gain = own.magnitude / ops.apply("unary", { squares }, { fn = "sqrt" })
  return sum * (is_linear and gain:reshape { gain.shape[1], 1 } or gain)
end

---It is computed on the device of `base`, and no weight of the base model is read.
---@param model npp.Model
---@param parameter npp.Parameter of the base
---@param base npp.Tensor f32: its values
---@return npp.Tensor values f32, and new
function merge.merged(model, parameter, base)
  local own = {}
  local _ <close> = scope.on_exit(function()
    for _, tensor in pairs(own) do
      tensor:close()
    end
  end)
  local added, module = find(model, parameter)
  local source = source_of(model, parameter)
  own.start = source and (source.loaded or source.adapter) and source:load():to(base.device) or nil
  for _, name in ipairs(added and { "A", "B", "bias", "magnitude", "rows" } or {}) do
    local held = assert(added)[name]
    own[name] = held and (held.tied or held):load():to(base.device)
  end
  return compute.run(base.device, function()
    local start = own.start and own.start:cast "f32" or base
    if not added or not module then
      return start:cast "f32"
    elseif added.rows then
      return with_rows(start, own.rows, added.ids)
    elseif parameter == module.bias then
      return start + own.bias * added.scale
    end
    return with_lora(module, added, start, own)
  end)
end

return merge
