-- What the tasks share whose rows have no ids: an image or a sound makes all their tokens.
local floats = require "npp.nn.floats"
local rows = require "npp.data.rows"

local whole_inputs = {}

---@param given any
---@param model npp.Model
---@param label string
---@return npp.Part part with a copy of the row, and no targets yet
function whole_inputs.part(given, model, label)
  local part = { row = rows.copy(given, label), first = 1, targets = {}, labels = {} }
  part.last = model.net.count_tokens(part)
  return part --[[@as npp.Part]]
end

---Where images may have any size, it is a square one with at least `length` tokens.
---@param net npp.Net
---@param length integer
---@return npp.Row
function whole_inputs.sample(net, length)
  local row = net:sample_floats()
  if not net.interpolates or length == net.usual_length then
    return row
  end
  local low, high, channels = 1, 1 << 14, row.pixel_values.shape[1]
  while low < high do
    local side = (low + high) // 2
    row.pixel_values = floats.made_up { channels, side, side }
    local part = { row = row }
    local ok, tokens = pcall(net.count_tokens, part) -- it may be too small
    if ok and tokens >= length then
      high = side
    else
      low = side + 1
    end
  end
  row.pixel_values = floats.made_up { channels, low, low }
  return row
end

return whole_inputs
