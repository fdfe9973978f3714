-- BigBird's attention. A row is cut into blocks. The first and the last see all of it; each other
-- sees those two, itself, its neighbours, and for each head a few picked at random. A row too short
-- for that has full attention.
--
-- Every block gets its own copy of the keys that it sees. The stream "seen" has those that all
-- heads share. The picked ones are laid out by block and head, and attended to as by a single head.
local core = require "npp.core"
local ops = require "npp.ops"
local random_blocks = require "npp.nn.random_blocks"
local rows = require "npp.data.rows"
local streams = require "npp.nn.streams"

local block_sparse = {}

---@param config table
---@param part npp.Part
---@return integer count of its blocks; 0 if it has full attention
---@return integer length
local function count_blocks(config, part)
  local length, size = #part.row.source_ids, config.block_size
  local is_short = length <= (5 + 2 * config.num_random_blocks) * size
  return is_short and 0 or (length - 1) // size + 1, length
end

---The keys that all heads of a block see, as runs of tokens.
---@param config table
---@param part npp.Part
---@param block integer from 0
---@return integer[] runs the first token, from 0, and the count of each
---@return integer keys in all
local function runs_of(config, part, block)
  local size, count, length = config.block_size, count_blocks(config, part)
  if block == 0 or block == count - 1 then
    return { 0, length }, length
  end
  local first, last = math.max(block - 1, 1), math.min(block + 1, count - 2)
  local band, tail = (last - first + 1) * size, length - (count - 1) * size
  return { 0, size, first * size, band, length - tail, tail }, size + band + tail
end

---Declares the streams. In "blocks" a short row has one item, which sees nothing.
---@param config table
---@param net npp.Net
function block_sparse.declare(config, net)
  net.streams.blocks = streams.derived(function(part)
    return math.max(count_blocks(config, part), 1)
  end)
  net.streams.seen = streams.derived(function(part)
    local total = 0
    for block = 0, count_blocks(config, part) - 1 do
      total = total + select(2, runs_of(config, part, block))
    end
    return total
  end)
end

---@param config table
---@param pass npp.Pass
---@return npp.Tensor tokens of the stream "seen"
---@return npp.Tensor spans over it
local function shared_keys(config, pass)
  local size = config.block_size
  local tokens = streams.input(pass, "seen tokens", { "seen" }, function(part, starts, list)
    for block = 0, count_blocks(config, part) - 1 do
      local runs = runs_of(config, part, block)
      for i = 1, #runs, 2 do
        streams.append_run(list, starts.source + runs[i], runs[i + 1])
      end
    end
  end)
  local spans = streams.input(pass, "spans of blocks", { "blocks", 4 }, function(part, starts, list)
    local key, count, length = starts.seen, count_blocks(config, part)
    if count == 0 then
      streams.append_span(list, starts.source, length, key, 0)
    end
    for block = 0, count - 1 do
      local first, keys = block * size, select(2, runs_of(config, part, block))
      streams.append_span(list, starts.source + first, math.min(size, length - first), key, keys)
      key = key + keys
    end
  end)
  return tokens, spans
end

---The two ways between [source, heads] and [blocks, heads, size].
---@param config table
---@param pass npp.Pass
---@return npp.Tensor inward
---@return npp.Tensor outward
local function reorderings(config, pass)
  local size, heads = config.block_size, config.encoder_attention_heads
  local inward = streams.input(
    pass,
    "inward",
    { "blocks", heads, size },
    function(part, starts, list)
      local at, count, length = #list, count_blocks(config, part)
      for block = 0, part.lengths.blocks - 1 do
        for head = 0, heads - 1 do
          for token = block * size, (block + 1) * size - 1 do
            at = at + 1
            list[at] = count > 0 and token < length and (starts.source + token) * heads + head or -1
          end
        end
      end
    end
  )
  local outward = streams.input(pass, "outward", { "source", heads }, function(part, starts, list)
    local at, count, length = #list, count_blocks(config, part)
    for token = 0, length - 1 do
      local first = (starts.blocks + token // size) * heads * size + token % size
      for head = 0, heads - 1 do
        at = at + 1
        list[at] = count > 0 and first + head * size or -1
      end
    end
  end)
  return inward, outward
end

---Outside training, transformers picks the first block every time.
---@param config table
---@param layer integer
---@return fun(pass: npp.Pass): npp.Tensor, npp.Tensor the picked blocks, and the spans over them
local function picker(config, layer)
  local size, heads = config.block_size, config.encoder_attention_heads
  local wanted, drawn = config.num_random_blocks, {}

  ---Visits each block of each head with its picks, and the count of keys in them.
  local function each_cell(part, is_training, visit)
    local count, length = count_blocks(config, part)
    local picks = rows.filled((count - 2) * heads * wanted, 0)
    if is_training and count > 0 then
      drawn[count] = drawn[count] or core.pack("i32", random_blocks.draw(config, layer, count))
      picks = core.unpack("i32", drawn[count])
    end
    for cell = 0, part.lengths.blocks * heads - 1 do
      local first = (cell - heads) * wanted
      local own, keys = table.move(picks, first + 1, first + wanted, 1, {}), 0
      table.sort(own, function(a, b) -- the last block may be short, so it ends the span
        return a % (count + 1) < b % (count + 1)
      end)
      for _, block in ipairs(own) do
        keys = keys + (block < 0 and 0 or math.min(size, length - block * size))
      end
      visit(cell, own, keys)
    end
  end

  return function(pass)
    local is_training = pass.graph.training
    local name = is_training and "picks of layer " .. layer or "picks"
    local blocks = streams.input(
      pass,
      name,
      { "blocks", heads, wanted },
      function(part, starts, list)
        each_cell(part, is_training, function(cell, own)
          for i = 1, wanted do
            local block = own[i] or -1
            list[#list + 1] = block < 0 and -1 or (starts.blocks + block) * heads + cell % heads
          end
        end)
      end
    )
    return blocks,
      streams.input(pass, "spans of " .. name, { "blocks", heads, 4 }, function(part, starts, list)
        each_cell(part, is_training, function(cell, _, keys)
          local first = (starts.blocks * heads + cell) * size
          streams.append_span(list, first, size, first * wanted, keys)
        end)
      end)
  end
end

---@param x npp.Tensor
---@param index npp.Tensor
---@param inverse npp.Tensor
---@return npp.Tensor
local function reorder(x, index, inverse)
  return (ops.apply("gather", { x, index, nil, inverse }, { inverse = true }))
end

---@param config table
---@param unit npp.Unit
---@param name string
---@param settings npp.AttentionSettings its dropout is for short rows alone, as in transformers
---@param layer integer from 0
---@return fun(q: npp.Tensor, k: npp.Tensor, v: npp.Tensor, pass: npp.Pass): npp.Tensor
function block_sparse.attention(config, unit, name, settings, layer)
  local heads, width, size = settings.heads, settings.head_size, config.block_size
  local to_all = unit:attention(name, settings)
  local to_shared = unit:attention(name, { heads = heads, head_size = width, causal = false })
  local to_picked = unit:attention(name, { heads = 1, head_size = width, causal = false })
  local pick = picker(config, layer)

  local function attend_to_picked(q, k, v, pass)
    local inward, outward = reorderings(config, pass)
    local blocks, spans = pick(pass)
    local function by_block(x)
      return reorder(x:reshape { "source", heads, width }, inward, outward)
    end
    local function picked(x)
      local copies = by_block(x):reshape({ "blocks", heads, size * width }):gather(blocks)
      return copies:reshape { "blocks", heads, config.num_random_blocks * size, width }
    end
    local o, lse = to_picked(by_block(q), picked(k), picked(v), { spans = spans, with_lse = true })
    return reorder(o, outward, inward):reshape(q.shape),
      reorder(lse, outward, inward):reshape { "source", heads }
  end

  return function(q, k, v, pass)
    if not streams.has(pass, "seen") then
      return (to_all(q, k, v))
    end
    local tokens, spans = shared_keys(config, pass)
    local o, lse =
      to_shared(q, k:gather(tokens), v:gather(tokens), { spans = spans, with_lse = true })
    local short = streams.spans(pass, "short rows", "source", "source", function(part)
      return 0, part.lengths.seen == 0 and part.lengths.source or 0
    end)
    return streams.join(o, lse, attend_to_picked(q, k, v, pass))
      + to_all(q, k, v, { spans = short })
  end
end

return block_sparse
