-- Jukebox's attention. A row's tokens lie in a table with `block` to a line. A layer sees a token's
-- own line, its column, the line before, the start of the row, all of it, or another stream.
local ops = require "npp.ops"
local streams = require "npp.nn.streams"

local factored = {}

local MOST_COLUMNS = 256 -- of a head, in the attention op
local UNSEEN = 1e30

---A stack's tokens, and how they are cut.
---@class npp.Factors
---@field stream string
---@field length fun(part: npp.Part): integer
---@field longest integer
---@field block integer
---@field prime integer the tokens at the start that a layer of that kind sees
---@field others? integer in each row of the stream "lyrics"

---Calls `visit` for each run of queries that have the same keys; places count from 0 in the row.
---@alias npp.Runs fun(factors: npp.Factors, length: integer, visit: fun(...: integer))

---@type table<string, { count?: "lines"|"columns", is_causal?: boolean, runs: npp.Runs }>
local KINDS = {
  line = {
    count = "lines",
    is_causal = true,
    runs = function(factors, length, visit)
      for first = 0, length - 1, factors.block do
        local count = math.min(factors.block, length - first)
        visit(first, count, first, count)
      end
    end,
  },
  previous = {
    count = "lines",
    runs = function(factors, length, visit)
      local block = factors.block
      for first = 0, length - 1, block do
        visit(
          first,
          math.min(block, length - first),
          math.max(first - block, 0),
          math.min(first, block)
        )
      end
    end,
  },
  column = { -- once the tokens lie column after column
    count = "columns",
    is_causal = true,
    runs = function(factors, length, visit)
      local first = 0
      for column = 1, math.min(factors.block, length) do
        local count = (length - column) // factors.block + 1
        visit(first, count, first, count)
        first = first + count
      end
    end,
  },
  prime = {
    is_causal = true,
    runs = function(factors, length, visit)
      visit(0, length, 0, math.min(factors.prime, length))
    end,
  },
  dense = {
    is_causal = true,
    runs = function(_, length, visit)
      visit(0, length, 0, length)
    end,
  },
  cross = {
    runs = function(factors, length, visit)
      visit(0, length, 0, assert(factors.others))
    end,
  },
}

---@param pass npp.Pass
---@param factors npp.Factors
---@return fun(x: npp.Tensor, is_back?: boolean): npp.Tensor turn to column after column, or back
local function turning(pass, factors)
  local stream, orders = factors.stream, {}
  for i, name in ipairs { "by columns", "by lines" } do
    orders[i] = streams.input(pass, stream .. " " .. name, { stream }, function(part, starts, list)
      local start, length, turned = starts[stream], factors.length(part), 0
      for column = 1, factors.block do
        for token = column, length, factors.block do
          turned = turned + 1
          list[start + (i == 1 and turned or token)] = start + (i == 1 and token or turned) - 1
        end
      end
    end)
  end
  return function(x, is_back)
    local operands = { x, orders[is_back and 2 or 1], nil, orders[is_back and 1 or 2] }
    return (ops.apply("gather", operands, { inverse = true }))
  end
end

---One layer's pattern.
---@class npp.Pattern
---@field name string
---@field count string the extent that has an item for each run
---@field widest integer the most keys of a run
---@field is_causal? boolean
---@field input fun(pass: npp.Pass, name: string, shape: npp.Shape, add: function, dtype?: string):
---  npp.Tensor `add` gets a list, and then each run of a micro-batch as a span

---@param net npp.Net
---@param factors npp.Factors
---@param name string
---@return npp.Pattern
local function pattern_of(net, factors, name)
  local kind, stream, block = KINDS[name], factors.stream, factors.block
  local count = kind.count and kind.count .. " of " .. stream or "rows"
  if kind.count then
    net.streams[count] = streams.derived(function(part)
      local length = factors.length(part)
      return kind.count == "lines" and (length - 1) // block + 1 or math.min(block, length)
    end)
  end
  local pattern = { name = name, count = count, is_causal = kind.is_causal, widest = 1 }
  kind.runs(factors, factors.longest, function(_, _, _, keys)
    pattern.widest = math.max(pattern.widest, keys)
  end)
  function pattern.input(pass, purpose, shape, add, dtype)
    local title = ("%s of %s %s"):format(purpose, name, stream)
    return streams.input(pass, title, shape, function(part, starts, list)
      local own, seen = starts[stream], starts[name == "cross" and "lyrics" or stream]
      kind.runs(factors, factors.length(part), function(query, queries, key, keys)
        add(list, own + query, queries, seen + key, keys)
      end)
    end, dtype)
  end
  return pattern
end

---Attention for heads that are too wide for the op, as the upsamplers' are. Each run's keys and
---values are the matrices of one group in a grouped product.
---@param pass npp.Pass
---@param pattern npp.Pattern
---@param heads integer
---@param drop fun(x: npp.Tensor, head: integer): npp.Tensor
---@return fun(q: npp.Tensor, k: npp.Tensor, v: npp.Tensor): npp.Tensor
local function by_products(pass, pattern, heads, drop)
  local groups, widest = pass.graph.extents[pattern.count], pattern.widest
  local starts = pattern.input(pass, "starts", { groups + 1 }, function(list, query, queries)
    list.runs, list[1] = (list.runs or 0) + 1, 0
    for group = list.runs, groups do -- those that no run fills are empty
      list[group + 1] = query + queries
    end
  end)
  local picks = pattern.input(pass, "keys", { groups * widest }, function(list, _, _, key, keys)
    for i = #list + 1, groups * widest do
      list[i] = -1
    end
    list.runs = (list.runs or 0) + 1
    for i = 1, keys do
      list[(list.runs - 1) * widest + i] = key + i - 1
    end
  end)
  local places = pass.graph:input("places to " .. widest, "f32", { 1, widest }, function()
    local list = {}
    streams.append_run(list, 1, widest)
    return list
  end)
  return function(q, k, v)
    local stream, size, results = q.shape[1], q.shape[2] // heads, {}
    local seen = pattern.input(pass, "seen", { stream, 1 }, function(list, _, queries, _, keys)
      for query = 1, queries do
        list[#list + 1] = pattern.is_causal and math.min(query, keys) or keys
      end
    end, "f32")
    local mask = seen:less(places) * -UNSEEN
    for head = 1, heads do
      local function own(x)
        return heads == 1 and x or x:columns((head - 1) * size + 1, size)
      end
      local attrs = { compute = pass.compute, groups = groups, dtype = "f32", scale = size ^ -0.5 }
      local scores = ops.apply("linear", { own(q), own(k):gather(picks), [8] = starts }, attrs)
      local shares = pass:narrow(drop((scores + mask):softmax(), head))
      attrs = { compute = pass.compute, groups = groups, dtype = pass.compute }
      results[head] = ops.apply("linear_dx", { shares, own(v):gather(picks), [5] = starts }, attrs)
    end
    return heads == 1 and results[1] or streams.beside(results)
  end
end

---@param unit npp.Unit
---@param name string
---@param kind "line"|"column"|"previous"|"prime"|"dense"|"cross"
---@param factors npp.Factors
---@param settings npp.AttentionSettings
---@return fun(q: npp.Tensor, k: npp.Tensor, v: npp.Tensor): npp.Tensor
function factored.attention(unit, name, kind, factors, settings)
  local net = unit.net
  local pattern = pattern_of(net, factors, kind)
  settings.causal = pattern.is_causal or false
  local attend = unit:attention(name, settings)
  unit.head_size = math.min(settings.head_size, MOST_COLUMNS)
  local function drop(x, head)
    return unit:dropout(name .. ".head." .. head, settings.dropout or 0)(x)
  end
  local function plain(q, k, v)
    local pass = net:current_pass()
    if settings.head_size > MOST_COLUMNS then
      return by_products(pass, pattern, settings.heads, drop)(q, k, v)
    end
    local spans = pattern.input(pass, "spans", { pattern.count, 4 }, streams.append_span)
    local places = kind == "prime" and pass:positions(0, factors.stream) or nil
    return (attend(q, k, v, { spans = spans, places = places }))
  end
  return kind ~= "column" and plain
    or function(q, k, v)
      local turn = turning(net:current_pass(), factors)
      return turn(plain(turn(q), turn(k), turn(v)), true)
    end
end

return factored
