-- One pass through a model while it is being recorded: what layers need to know about the job, and
-- the micro-batch's inputs. Rows lie one after another as "tokens", with no padding.
local ops = require "npp.ops"
local random = require "npp.random"

---Rows that run together. The first three fields are the sizes of the graph's extents.
---@class npp.MicroBatch
---@field tokens integer
---@field rows integer
---@field targets integer
---@field parts npp.Part[]
---@field weights? number[] what the sum of each loss term is multiplied by, in training

---A row, or a piece of one.
---@class npp.Part
---@field index? integer its place among the parts of its batch
---@field row npp.Row
---@field first integer its first token, from 1; those before it are in the KV cache
---@field last integer
---@field cache_start? integer the place of the row's first token in the KV cache, from 0
---@field targets integer[] the tokens, from 1, whose successor is predicted
---@field key? integer what its dropout masks are drawn from

---@class npp.Pass
---@field graph npp.Graph
---@field compute string the type of matrix products and of the activations between them
---@field dropout boolean
---@field cache? npp.Cache
---@field private narrowed table<npp.Tensor, npp.Tensor>
local Pass = {}
Pass.__index = Pass

---@param graph npp.Graph
---@param settings { compute: string, dropout?: boolean, cache?: npp.Cache }
---@return npp.Pass
function Pass.new(graph, settings)
  return setmetatable({
    graph = graph,
    compute = settings.compute,
    dropout = settings.dropout or false,
    cache = settings.cache,
    narrowed = {},
  }, Pass)
end

local scratch = {} -- every feeder fills this one list, so that a step leaves little garbage

---An i32 input with an element for each token, or for each target.
---@private
---@param name string
---@param extent "tokens"|"targets"
---@param element fun(part: npp.Part, token: integer, before: integer, row: integer): integer
---  `before` counts the tokens of the earlier parts, and `row` those parts
---@return npp.Tensor
function Pass:indices(name, extent, element)
  return self.graph:input(name, "i32", { extent }, function(micro_batch)
    local count, before = 0, 0
    for index, part in ipairs(micro_batch.parts) do
      local chosen = extent == "targets" and part.targets
      for i = chosen and 1 or part.first, chosen and #chosen or part.last do
        count = count + 1
        scratch[count] = element(part, chosen and chosen[i] or i, before, index - 1)
      end
      before = before + part.last - part.first + 1
    end
    return scratch, count
  end)
end

---@return npp.Tensor i32 [tokens]
function Pass:input_ids()
  return self:indices("input_ids", "tokens", function(part, token)
    return part.row.input_ids[token]
  end)
end

---@param start? integer the position of a row's first token; default 0
---@return npp.Tensor i32 [tokens]
function Pass:positions(start)
  start = start or 0
  return self:indices("positions from " .. start, "tokens", function(_, token)
    return start + token - 1
  end)
end

---@return npp.Tensor i32 [tokens]: where in the KV cache each belongs
function Pass:cache_places()
  return self:indices("cache_places", "tokens", function(part, token)
    return part.cache_start + token - 1
  end)
end

---@return npp.Tensor i32 [targets]: where among the tokens each prediction is made
function Pass:target_tokens()
  return self:indices("target_tokens", "targets", function(part, token, before)
    return before + token - part.first
  end)
end

---@return npp.Tensor i32 [targets]: the row of each
function Pass:target_rows()
  return self:indices("target_rows", "targets", function(_, _, _, row)
    return row
  end)
end

---@return npp.Tensor i32 [targets]: the token that is to be predicted
function Pass:target_ids()
  return self:indices("target_ids", "targets", function(part, token)
    return (part.row.labels or part.row.input_ids)[token + 1]
  end)
end

---@return npp.Tensor i32 [rows, 4], as the attention op takes it
function Pass:spans()
  return self.graph:input("spans", "i32", { "rows", 4 }, function(micro_batch)
    local list, before = {}, 0
    for _, part in ipairs(micro_batch.parts) do
      local queries = part.last - part.first + 1
      table.move({ before, queries, part.cache_start or before, part.last }, 1, 4, #list + 1, list)
      before = before + queries
    end
    return list
  end)
end

---Adds a dropout site to an op's constants, if dropout is on.
---@param attrs table
---@param probability number?
---@param site string a name that no other site has
---@param extent? "tokens"|"targets" what the rows of the op's input are; default "tokens"
---@return npp.Tensor? keys
function Pass:add_dropout(attrs, probability, site, extent)
  if not self.dropout or not probability or probability == 0 then
    return nil
  end
  attrs.dropout, attrs.salt = probability, random.of_name(0, site)
  extent = extent or "tokens"
  return self:indices("keys of " .. extent, extent, function(part, token)
    return (random.mix(part.key, token) >> 32) - 0x80000000
  end)
end

---`x` in the compute type. The layers that read one tensor share one conversion.
---@param x npp.Tensor
---@return npp.Tensor
function Pass:narrow(x)
  if x.dtype ~= self.compute and not self.narrowed[x] then
    self.narrowed[x] = ops.apply("cast", { x }, { dtype = self.compute })
  end
  return self.narrowed[x] or x
end

return Pass
