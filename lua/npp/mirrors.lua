-- One trainable tensor with copies on other devices: a tied weight, or a replica's parameter. Only
-- the first of each group is given to an optimizer.
local Gradients = require "npp.gradients"
local Tensor = require "npp.tensor"
local ops = require "npp.ops"

---@alias npp.MirrorGroup npp.Tensor[] the original, and then its copies, all of one type and shape

local mirrors = {}

---Adds the copies' gradients to the original's, in the group's order, and clears theirs. The
---running sum travels in the copies' own values, so it needs no memory: `spread` must come before
---they are read again.
---@param groups npp.MirrorGroup[]
function mirrors.sum(groups)
  for place = 2, math.maxinteger do
    local copies, out, back = {}, {}, {}
    for _, group in ipairs(groups) do
      local copy = group[place]
      if copy then
        table.insert(copies, copy)
        table.insert(out, { copy, group[1].grad })
        table.insert(back, { group[1].grad, copy.grad })
      end
    end
    if #copies == 0 then
      return
    end
    Tensor.copy_all(out)
    local gradients <close> = Gradients.new(copies)
    gradients:run("add", function(tensors)
      for _, tensor in ipairs(tensors) do
        ops.apply("binary", { tensor.grad, tensor }, { fn = "add", into = { tensor.grad } })
      end
    end)
    Tensor.copy_all(back)
    gradients:clear()
  end
end

---Gives each copy the original's values.
---@param groups npp.MirrorGroup[]
function mirrors.spread(groups)
  local transfers = {}
  for _, group in ipairs(groups) do
    for place = 2, #group do
      table.insert(transfers, { group[place]:allocate(), group[1] })
    end
  end
  Tensor.copy_all(transfers)
end

return mirrors
