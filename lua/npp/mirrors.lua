-- One trainable tensor with copies on other devices: a tied weight, or a replica's parameter. Only
-- the first of each group is given to an optimizer.
local Gradients = require "npp.gradients"
local Tensor = require "npp.tensor"
local devices = require "npp.devices"
local ops = require "npp.ops"

---@alias npp.MirrorGroup npp.Tensor[] the original, and then its copies, all of one type and shape

local mirrors = {}

---@param groups npp.MirrorGroup[]
---@return integer
local function largest(groups)
  local size = 0
  for _, group in ipairs(groups) do
    size = math.max(size, #group)
  end
  return size
end

---@param tensors npp.Tensor[]
---@return npp.Gradients of those that this rank holds
local function own_gradients(tensors)
  local own = {}
  for _, tensor in ipairs(tensors) do
    own[#own + 1] = not devices.is_remote(tensor.device) and tensor or nil
  end
  return Gradients.new(own)
end

---Adds other tensors' gradients to those of some, in whose values they land on the way.
---@param copies npp.Tensor[][] each { tensor, another's gradient }
local function absorb(copies)
  local takers = {}
  for i, copy in ipairs(copies) do
    takers[i] = copy[1]
  end
  Tensor.copy_all(copies)
  local gradients <close> = own_gradients(takers)
  gradients:run("add", function(tensors)
    for _, tensor in ipairs(tensors) do
      ops.apply("binary", { tensor.grad, tensor }, { fn = "add", into = { tensor.grad } })
    end
  end)
end

---Adds the copies' gradients to the original's, pair by pair in a fixed order, and clears theirs.
---The sums travel in the copies' own values, so they need no memory: `spread` must come before
---those are read again.
---@param groups npp.MirrorGroup[]
function mirrors.sum(groups)
  local size, distance = largest(groups), 1
  while 2 + distance <= size do
    local pairings = {}
    for _, group in ipairs(groups) do
      for place = 2, #group - distance, 2 * distance do
        pairings[#pairings + 1] = { group[place], group[place + distance].grad }
      end
    end
    absorb(pairings)
    distance = 2 * distance
  end
  local out, back, copies = {}, {}, {}
  for _, group in ipairs(groups) do
    out[#out + 1] = group[2] and { group[2], group[1].grad }
    back[#back + 1] = group[2] and { group[1].grad, group[2].grad }
    table.move(group, 2, #group, #copies + 1, copies)
  end
  absorb(out)
  Tensor.copy_all(back)
  local gradients <close> = own_gradients(copies)
  gradients:clear()
end

---Gives each copy the original's values. In every round, all that have them pass them on.
---@param groups npp.MirrorGroup[]
function mirrors.spread(groups)
  local size, done = largest(groups), 1
  while done < size do
    local transfers = {}
    for _, group in ipairs(groups) do
      for place = done + 1, math.min(2 * done, #group) do
        local copy = group[place]:storage():is_filled() and group[place] or group[place]:allocate()
        transfers[#transfers + 1] = { copy, group[place - done] }
      end
    end
    Tensor.copy_all(transfers)
    done = 2 * done
  end
end

return mirrors
