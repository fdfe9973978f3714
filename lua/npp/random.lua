-- Counter-based randomness: a value depends on its coordinates, never on what was drawn before.
local random = {}

---Hashes `state` with one more coordinate (SplitMix64's mixing step).
---@param state integer
---@param coordinate integer
---@return integer
function random.mix(state, coordinate)
  local x = state + (coordinate + 1) * 0x9e3779b97f4a7c15
  x = (x ~ x >> 30) * 0xbf58476d1ce4e5b9
  x = (x ~ x >> 27) * 0x94d049bb133111eb
  return x ~ x >> 31
end

---@param seed integer
---@param name string
---@return integer hash from 0 to 2^32 - 1
function random.of_name(seed, name)
  for i = 1, #name do
    seed = random.mix(seed, name:byte(i))
  end
  return seed >> 32
end

return random
