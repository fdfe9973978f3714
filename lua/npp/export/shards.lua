-- Writes weights as transformers lays them out: one file, or shards and an index. Each weight is
-- made, written and freed before the next.
local Progress = require "npp.progress"
local Tensor = require "npp.tensor"
local bitsandbytes = require "npp.checkpoint.bitsandbytes"
local core = require "npp.core"
local format = require "npp.format"
local json = require "npp.json"
local safetensors = require "npp.safetensors"

local shards = {}

local SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
local PIECE_BYTES = 1 << 20

---@class npp.Outgoing
---@field name string
---@field dtype string
---@field shape integer[] in the file
---@field make fun(): npp.Tensor of that type and shape; the caller closes it
---@field entries? npp.Entry[]

---@param name string
---@return boolean whether some export could have written it
function shards.is_weight_file(name)
  return name == SINGLE or name == INDEX or name:find "^model%-%d+%-of%-%d+%.safetensors$" ~= nil
end

---@param weights npp.Outgoing[]
---@param float string
---@param limit integer bytes, which only a shard of one weight exceeds
---@return npp.Outgoing[][] groups
---@return integer bytes
local function divide(weights, float, limit)
  local groups, filled, total = {}, 0, 0
  for _, weight in ipairs(weights) do
    local name, dtype, shape, bytes = weight.name, weight.dtype, weight.shape, 0
    weight.entries = weight.entries
      or Tensor.KINDS[dtype] == "quantized" and bitsandbytes.entries(name, dtype, shape, float)
      or { { name = name, dtype = dtype, shape = shape, at = 0 } }
    for _, entry in ipairs(weight.entries) do
      bytes = bytes + safetensors.size(entry)
    end
    if #groups == 0 or filled + bytes > limit then
      groups[#groups + 1], filled = {}, 0
    end
    table.insert(groups[#groups], weight)
    filled, total = filled + bytes, total + bytes
  end
  return groups, total
end

---@param weight npp.Outgoing
---@param append fun(name: string, bytes: string)
local function write_weight(weight, append)
  local tensor <close> = weight.make()
  for _, entry in ipairs(weight.entries) do
    if entry.text then
      append(entry.name, entry.text(tensor))
    else
      local size = safetensors.size(entry)
      for done = 0, size - 1, PIECE_BYTES do
        core.check_interrupt()
        append(entry.name, tensor:bytes(entry.at + done, math.min(PIECE_BYTES, size - done)))
      end
    end
  end
end

---@param folder string
---@param weights npp.Outgoing[]
---@param float string the type that quantized weights are to be dequantized to
---@param limit integer the bytes of a shard
---@return integer bytes
---@return integer files
function shards.write(folder, weights, float, limit)
  local groups, total = divide(weights, float, limit)
  local progress <close> = Progress.new("writing", total)
  local weight_map, done = {}, 0
  for i, group in ipairs(groups) do
    local file = #groups == 1 and SINGLE or ("model-%05d-of-%05d.safetensors"):format(i, #groups)
    local entries = {}
    for _, weight in ipairs(group) do
      for _, entry in ipairs(weight.entries) do
        entries[entry.name], weight_map[entry.name] = entry, file
      end
    end
    safetensors.stream(folder .. "/" .. file, entries, function(append)
      for _, weight in ipairs(group) do
        write_weight(weight, function(name, bytes)
          append(name, bytes)
          done = done + #bytes
          progress:update(done, format.bytes(done))
        end)
      end
    end)
  end
  if #groups > 1 then
    json.write(
      folder .. "/" .. INDEX,
      { metadata = { total_size = total }, weight_map = weight_map }
    )
  end
  return total, #groups
end

return shards
