-- A seeded shuffle that takes no memory: where any one row goes is computed from the seed alone.
local mix = require("npp.random").mix

local ROUNDS, LEAST_HALF_BITS = 6, 3 -- fewer of either would favour some orders of a short list

---A Feistel network permutes the numbers below a power of four. It is applied again to any result
---that is out of range, which leaves a permutation of the range.
---@param count integer
---@param seed integer
---@return fun(position: integer): integer index both from 1 to `count`
return function(count, seed)
  local bits, keys = LEAST_HALF_BITS, {}
  while 1 << 2 * bits < count do
    bits = bits + 1
  end
  for round = 1, ROUNDS do
    keys[round] = mix(seed, round)
  end
  local mask = (1 << bits) - 1
  return function(position)
    local index = position - 1
    repeat
      local high, low = index >> bits, index & mask
      for round = 1, ROUNDS do
        high, low = low, high ~ mix(keys[round], low) & mask
      end
      index = high << bits | low
    until index < count
    return index + 1
  end
end
