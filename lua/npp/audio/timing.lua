-- What tells Jukebox's top prior where in its song a code is. The bins are worked out in f32, as
-- transformers does, since rounding decides those at a border.
local timing = { SIGNALS = { "total_length", "absolute_pos", "relative_pos" } }

---@param x number
---@return number
local function f32(x)
  return (("f"):unpack(("f"):pack(x)))
end

---@param net npp.Net
---@param signal string
---@param row npp.Row
---@param code integer from 1
---@return integer bin from 0; it may be out of range
function timing.bin(net, signal, row, code)
  local config, total, offset, length = net.config, table.unpack(row.metadata_ids, 1, 3)
  local first, last = f32(offset), f32(offset + length)
  local least, most = 0, config.max_duration * config.sampling_rate
  if signal == "total_length" then
    first, last, least = f32(total), f32(total), config.min_duration * config.sampling_rate
  elseif signal == "relative_pos" then
    first, last, most = f32(first / f32(total)), math.min(f32(last / f32(total)), 1), 1
  end
  local position = f32(first + f32(f32(last - first) * f32((code - 1) / net.music.prior.n_ctx)))
  return math.floor(f32(config.timing_dims * f32(f32(position - f32(least)) / f32(most - least))))
end

return timing
