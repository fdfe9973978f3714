-- What contrastive models share: embeddings of length 1, and the loss that pairs them.
local ops = require "npp.ops"

local similarity = {}

---@param x npp.Tensor f32 [any, width]
---@param epsilon? number added to each length
---@return npp.Tensor rows of length 1
function similarity.unit(x, epsilon)
  local lengths = x:norm(-1):reshape { x.shape[1], 1 }
  return x / (epsilon and lengths + epsilon or lengths)
end

---@param a npp.Tensor f32 [n, width]
---@param b npp.Tensor f32 [m, width]
---@return npp.Tensor f32 [n, m]: the product of each row with each
function similarity.products(a, b)
  return (ops.apply("linear", { a, b }, { compute = "f32", dtype = "f32" }))
end

---The mean of two cross-entropies: each row is to pick its own column, and each column its row.
---@param pass npp.Pass
---@param logits npp.Tensor f32 [n, n]
---@return npp.Tensor losses f32 [n]
---@return npp.Tensor best f32 [n, 2], from 0: the column that each row picks, and the reverse
function similarity.symmetric_loss(pass, logits)
  local count, list = logits.shape[1], {}
  for i = 1, count do
    list[i] = i - 1
  end
  local diagonal = pass.graph:input("diagonal", "i32", { count }, function()
    return list
  end)
  local sum, best
  for side, scores in ipairs { logits, logits:transpose() } do
    local pair = ops.apply("pick_logits", { scores, diagonal })
    local losses = pair:columns(2, 1) - pair:columns(1, 1)
    local picked = scores:argmax():cast("f32"):reshape { count, 1 }
    sum = sum and sum + losses or losses
    best = ops.apply("columns_back", { picked, best }, { offset = side - 1, shape = { count, 2 } })
  end
  return (sum * 0.5):reshape { count }, best
end

return similarity
