-- Which blocks BigBird's attention picks at random in training. A model has learnt with these very
-- ones: transformers draws them from NumPy's generator, seeded with the layer's number each time.
local core = require "npp.core"

local random_blocks = {}

local WORDS, MASK = 624, 0xffffffff

---MT19937.
---@param seed integer
---@return fun(): integer draw 32 bits
local function twister(seed)
  local state, at = { [0] = seed }, 0
  for i = 1, WORDS - 1 do
    state[i] = (1812433253 * (state[i - 1] ~ state[i - 1] >> 30) + i) & MASK
  end
  return function()
    local after = (at + 1) % WORDS
    local mixed = state[at] & 0x80000000 | state[after] & 0x7fffffff
    local word = state[(at + 397) % WORDS] ~ mixed >> 1 ~ (mixed & 1) * 0x9908b0df
    state[at], at = word, after
    word = word ~ word >> 11
    word = word ~ word << 7 & 0x9d2c5680
    word = word ~ word << 15 & 0xefc60000
    return word ~ word >> 18
  end
end

---The numbers in some ranges, shuffled as `numpy.random.permutation` does it.
---@param draw fun(): integer
---@param ... integer the first and the last of each range
---@return integer[]
local function shuffled(draw, ...)
  local list, bounds = {}, { ... }
  for i = 1, #bounds, 2 do
    for block = bounds[i], bounds[i + 1] do
      list[#list + 1] = block
    end
  end
  for last = #list - 1, 1, -1 do
    local mask = 1
    while mask < last do
      mask = 2 * mask + 1
    end
    local other
    repeat
      other = draw() & mask
    until other <= last
    list[last + 1], list[other + 1] = list[other + 1], list[last + 1]
  end
  return list
end

---Rows of the paper's lengths: blocks from the first 1,024 tokens. All the blocks that the model
---could have are drawn for, head after head.
---@param config table
---@param draw fun(): integer
---@param keep fun(block: integer, head: integer, candidates: integer[])
local function draw_as_published(config, draw, keep)
  local size = config.block_size
  local most = config.max_position_embeddings // size
  local limit = 1024 > 2 * size and 1024 // size - 1 or most - 1
  local last = math.min(limit, most - 2)
  for head = 1, config.encoder_attention_heads do
    for block = 1, most - 2 do
      if block <= 2 then
        keep(block, head, shuffled(draw, block + 2, last))
      elseif block >= most - 3 or block - 2 > limit then
        keep(block, head, shuffled(draw, 1, last))
      else
        keep(block, head, shuffled(draw, 1, block - 2, block + 2, last))
      end
    end
  end
end

---Rows of other lengths: blocks from the first few, but for those that are seen anyway.
---@param config table
---@param count integer
---@param draw fun(): integer
---@param keep fun(block: integer, head: integer, candidates: integer[])
local function draw_by_plan(config, count, draw, keep)
  local last = 2 * config.num_random_blocks + 4
  for block = 1, count - 2 do
    local opposite = block == 1 and last - 1 or block == last - 1 and 1
    for head = 1, config.encoder_attention_heads do
      local candidates = {}
      for _, other in ipairs(shuffled(draw, 0, last)) do
        local is_seen = math.abs(other - block) <= 1 or other == 0 or other == last
        candidates[#candidates + 1] = not is_seen and other ~= opposite and other or nil
      end
      keep(block, head, candidates)
    end
  end
end

local PUBLISHED = { [1024] = true, [3072] = true, [4096] = true }

---@param config table
---@param layer integer from 0
---@param count integer blocks in the row
---@return integer[] picks [count - 2, heads, num_random_blocks]: blocks from 0, for each but the
---  first and the last. It is -1 where a config leaves too few to pick from.
function random_blocks.draw(config, layer, count)
  local heads, wanted, picks = config.encoder_attention_heads, config.num_random_blocks, {}
  local function keep(block, head, candidates)
    core.check_interrupt()
    for i = 1, block <= count - 2 and wanted or 0 do
      local pick = candidates[#candidates == 1 and 1 or i]
      picks[((block - 1) * heads + head - 1) * wanted + i] = pick and pick < count and pick or -1
    end
  end
  for i = 1, (count - 2) * heads * wanted do
    picks[i] = -1
  end
  if PUBLISHED[count * config.block_size] then
    draw_as_published(config, twister(layer), keep)
  else
    draw_by_plan(config, count, twister(layer), keep)
  end
  return picks
end

return random_blocks
