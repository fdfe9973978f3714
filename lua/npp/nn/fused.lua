-- The output of one linear layer that makes queries, keys and values together.
local fused = {}

---Cuts it in three, where its columns are `groups` runs that each hold a third of all three.
---@param x npp.Tensor [tokens, 3 * width]
---@param groups integer
---@return npp.Tensor first [tokens, width]
---@return npp.Tensor second
---@return npp.Tensor third
function fused.thirds(x, groups)
  local tokens, width = x.shape[1], x.shape[2] // 3
  local run = width // groups
  local grouped = x:reshape { tokens, groups, 3 * run }
  local function third(index)
    return grouped:columns(index * run + 1, run):reshape { tokens, width }
  end
  return third(0), third(1), third(2)
end

return fused
