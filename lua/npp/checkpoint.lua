-- The weights of a checkpoint, in one file or in shards: found by name, and read on demand.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local errors = require "npp.errors"
local safetensors = require "npp.safetensors"

local SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

---@class npp.Checkpoint
---@field private name string
---@field private prefix string
---@field private stored table<string, npp.StoredTensor>
---@field private claimed table<string, boolean>
local Checkpoint = {}
Checkpoint.__index = Checkpoint

---@param source npp.Source
---@param reason string? why there is no single file
---@return table<string, npp.StoredTensor>
local function read_shards(source, reason)
  local absent = ("%s, nor %s; only safetensors weights can be read"):format(reason, INDEX)
  local index = errors.check(source:json(INDEX), absent)
  if type(index.weight_map) ~= "table" then
    errors.raise("%s: 'weight_map' is missing", source:path(INDEX))
  end
  local shards, stored = {}, {}
  for _, name in ipairs(errors.names(index.weight_map)) do
    local file = index.weight_map[name]
    shards[file] = shards[file] or safetensors.index(source:path(file))
    stored[name] = shards[file][name]
      or errors.raise("%s lacks '%s', which %s promises", source:path(file), name, INDEX)
  end
  return stored
end

---Reads the headers.
---@param source npp.Source
---@param prefix string that a checkpoint saved without its head leaves off its names: "model"
---@return npp.Checkpoint
function Checkpoint.open(source, prefix)
  local single, reason = source:find(SINGLE)
  local stored = single and safetensors.index(single) or read_shards(source, reason)
  local self = { name = source.name, prefix = prefix .. ".", stored = stored, claimed = {} }
  return setmetatable(self, Checkpoint)
end

local TORCH_NAMES = { float32 = "f32", bfloat16 = "bf16", float16 = "f16" }

---The checkpoint that transformers would save for a config. It has no files, so it serves to plan.
---@param source npp.Source
---@param config table
---@param net npp.Net
---@return npp.Checkpoint
function Checkpoint.assume(source, config, net)
  local dtype, stored = TORCH_NAMES[config.dtype or config.torch_dtype] or "f32", {}
  for _, unit in ipairs(net.units) do
    for _, parameter in ipairs(unit.parameters) do
      local name, shape = parameter.name, parameter.shape
      stored[name] = not parameter.tied
          and {
            name = name,
            dtype = dtype,
            shape = parameter.transposed and { shape[2], shape[1] } or shape,
            bytes = core.size_of(dtype, shape),
          }
        or nil
    end
  end
  return setmetatable(
    { name = source.name, prefix = ".", stored = stored, claimed = {} },
    Checkpoint
  )
end

---@param name string
---@param shape integer[] that config.json implies
---@return npp.StoredTensor? stored nil if the checkpoint has no such tensor
function Checkpoint:find(name, shape)
  local has_prefix = name:sub(1, #self.prefix) == self.prefix
  local stored = self.stored[name] or has_prefix and self.stored[name:sub(#self.prefix + 1)]
  if not stored then
    return nil
  end
  local found, wanted = table.concat(stored.shape, ", "), table.concat(shape, ", ")
  if found ~= wanted then
    errors.raise("%s: '%s' is [%s], but config.json implies [%s]", stored.path, name, found, wanted)
  elseif Tensor.KINDS[stored.dtype] ~= "float" then
    errors.raise("%s: '%s' is %s, not f32, bf16 or f16", stored.path, name, stored.dtype)
  end
  self.claimed[stored.name] = true
  return stored
end

---Like `find`, for a tensor that must be there.
---@param name string
---@param shape integer[]
---@return npp.StoredTensor
function Checkpoint:get(name, shape)
  return errors.check(self:find(name, shape), ("%s: the weights lack '%s'"):format(self.name, name))
end

-- Masks and tables that older versions of transformers saved, and that follow from the config.
local BUFFERS = { "%.attn%.bias$", "%.attn%.masked_bias$", "%.rotary_emb%.inv_freq$" }

---@return string[] names of the weights that nothing has asked for
function Checkpoint:unclaimed()
  local names = {}
  for _, name in ipairs(errors.names(self.stored)) do
    local expected = self.claimed[name]
    for _, pattern in ipairs(BUFFERS) do
      expected = expected or name:find(pattern) ~= nil
    end
    names[#names + 1] = not expected and name or nil
  end
  return names
end

return Checkpoint
