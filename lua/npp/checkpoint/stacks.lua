-- Weights that a checkpoint may hold in pieces, such as the stack of a layer's experts. Files have
-- a matrix for each expert, or else, as transformers 5 can save them, one three-dimensional tensor.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local errors = require "npp.errors"

local stacks = {}

---@param stored npp.StoredTensor
---@param shape integer[]
local function check(stored, shape)
  local found, wanted = table.concat(stored.shape, ", "), table.concat(shape, ", ")
  if Tensor.KINDS[stored.dtype] ~= "float" then
    local text = "%s: '%s' is %s; like transformers, npplua reads these experts and their router "
      .. "only as floats, and `quantize` then quantizes the experts"
    errors.raise(text, stored.path, stored.name, stored.dtype)
  elseif found ~= wanted then
    local text = "%s: '%s' is [%s], but config.json implies [%s]"
    errors.raise(text, stored.path, stored.name, found, wanted)
  end
end

---@param parameter npp.Parameter
---@return integer[] shape of each of its pieces
local function piece_shape(parameter)
  return { parameter.shape[1] // #parameter.pieces, parameter.shape[2] }
end

---@param parameter npp.Parameter
---@param list npp.StoredTensor[]
---@return npp.StoredTensor matrix of their rows, one after another
local function join(parameter, list)
  local first = list[1]
  local whole = { name = parameter.name, path = first.path, modified = first.modified }
  whole.dtype, whole.shape, whole.bytes, whole.parts = first.dtype, parameter.shape, 0, {}
  for i, stored in ipairs(list) do
    if stored.dtype ~= first.dtype then
      local text = "%s: '%s' is %s, but '%s' is %s"
      errors.raise(text, stored.path, stored.name, stored.dtype, first.name, first.dtype)
    end
    whole.parts[i] = { stored = stored, at = whole.bytes, bytes = stored.bytes }
    whole.bytes = whole.bytes + stored.bytes
  end
  return whole
end

---@param parameter npp.Parameter one that has `pieces`
---@param claim fun(name: string): npp.StoredTensor?
---@return npp.StoredTensor?
function stacks.find(parameter, claim)
  local whole = claim(parameter.name)
  if whole then
    local rows, columns, layers = parameter.shape[1], parameter.shape[2], parameter.layers
    local is_flat = not layers or not whole.path -- as one is that is only assumed
    check(whole, is_flat and parameter.shape or { layers, rows // layers, columns })
    return join(parameter, { whole })
  end
  local list = {}
  for i, name in ipairs(claim(parameter.pieces[1]) and parameter.pieces or {}) do
    list[i] = claim(name) or errors.raise("%s: the weights lack '%s'", list[1].path, name)
    check(list[i], piece_shape(parameter))
  end
  return list[1] and join(parameter, list)
end

---@param parameter npp.Parameter one that has `pieces`
---@param dtype string a float type
---@return npp.Entry[] entries that write it piece by piece, as transformers does
function stacks.entries(parameter, dtype)
  local entries, shape = {}, piece_shape(parameter)
  for i, name in ipairs(parameter.pieces) do
    entries[i] =
      { name = name, dtype = dtype, shape = shape, at = (i - 1) * core.size_of(dtype, shape) }
  end
  return entries
end

return stacks
