-- The keys and values that generation keeps, on the devices of their layers. Each row has a run of
-- a cache's places.
local Graph = require "npp.graph"
local Tensor = require "npp.tensor"
local ops = require "npp.ops"

---@class npp.Cache
---@field capacity integer tokens
---@field tensors npp.Tensor[]
---@field sources? npp.Cache an encoder-decoder's other one, of what it attends to in the source
---@field private layers table<string, npp.Tensor[]>
---@field private runs { start: integer, stop: integer, owner: table }[] in order
local Cache = {}
Cache.__index = Cache

---One with room for the longest row, and beside it for rows of the others' mean length.
---@param lengths integer[]
---@param rows integer at once
---@return npp.Cache
function Cache.new(lengths, rows)
  local longest, total = 0, 0
  for _, length in ipairs(lengths) do
    longest, total = math.max(longest, length), total + length
  end
  local capacity = longest + (total - longest) * (rows - 1) // math.max(#lengths - 1, 1)
  return setmetatable({ capacity = capacity, tensors = {}, layers = {}, runs = {} }, Cache)
end

---Records the storing of new tokens' values.
---@param values npp.Tensor [tokens, width]
---@param places npp.Tensor i32 [tokens]
---@return npp.Tensor all [capacity, width]
function Cache:append(values, places)
  local tensor = Tensor.declare(values.device, values.dtype, { self.capacity, values.shape[2] })
  table.insert(self.tensors, tensor)
  return (ops.apply("scatter", { values, places }, { into = { tensor } }))
end

---Records the storing of one layer's keys and values of the source.
---@param layer string
---@param k npp.Tensor [source, width]
---@param v npp.Tensor? nil to store one tensor, which need not be keys
---@param pass npp.Pass
function Cache:write(layer, k, v, pass)
  local places = pass:each("source_places", "source", function(part, item)
    return part.row.source_start + item - 1
  end)
  self.layers[layer] = {}
  for i, values in ipairs { k, v } do
    self:append(values, places)
    self.layers[layer][i] = self.tensors[#self.tensors]
  end
end

---What `write` has stored, for another step.
---@param layer string
---@param pass npp.Pass
---@return npp.Tensor k
---@return npp.Tensor v
---@return npp.Tensor spans of each row's tokens over its source
function Cache:read(layer, pass)
  local spans = pass.graph:input("spans over sources", "i32", { "rows", 4 }, function(micro_batch)
    local list, query = {}, 0
    for _, part in ipairs(micro_batch.parts) do
      local row, count = part.row, part.last - part.first + 1
      table.move({ query, count, row.source_start, row.source_length }, 1, 4, #list + 1, list)
      query = query + count
    end
    return list
  end)
  return self.layers[layer][1], self.layers[layer][2], spans
end

---A step that copies places to others. A micro-batch has their lists, `from` and `to`.
---@param most integer in one micro-batch
---@return npp.Program
function Cache:mover(most)
  local graph <close> = Graph.new(self.tensors[1].device, { extents = { moves = most } })
  local function input(name)
    return graph:input(name, "i32", { "moves" }, function(micro_batch)
      return micro_batch[name]
    end)
  end
  graph:record(function()
    for _, tensor in ipairs(self.tensors) do
      graph:use_device(tensor.device)
      ops.apply("scatter", { tensor:gather(input "from"), input "to" }, { into = { tensor } })
    end
  end)
  return graph:compile()
end

---Finds a run of free places.
---@param owner table
---@param length integer
---@return integer? start from 0
function Cache:take(owner, length)
  local start = 0
  for i = 1, #self.runs + 1 do
    local neighbour = self.runs[i]
    if (neighbour and neighbour.start or self.capacity) - start >= length then
      table.insert(self.runs, i, { start = start, stop = start + length, owner = owner })
      return start
    end
    start = neighbour and neighbour.stop
  end
end

---@param owner? table default: everyone
function Cache:vacate(owner)
  for i = #self.runs, 1, -1 do
    if not owner or self.runs[i].owner == owner then
      table.remove(self.runs, i)
    end
  end
  if self.sources then
    self.sources:vacate(owner)
  end
end

return Cache
