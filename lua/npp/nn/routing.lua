-- How tokens choose experts. A choice is a mask over [tokens, experts], so no shape depends on the
-- data; the chosen pairs are then listed by expert, in [tokens, k] slots, some perhaps empty.
local ops = require "npp.ops"
local random = require "npp.random"

local routing = {}

---@param logits npp.Tensor f32 [tokens, experts]
---@return npp.Tensor probabilities
---@return npp.Tensor lse [tokens, 1]
function routing.softmax(logits)
  local none = ops.full({ logits.shape[1] }, -1, { dtype = "i32" })
  local lse = ops.apply("pick_logits", { logits, none }):columns(2, 1)
  return (logits - lse):exp(), lse
end

---@param x npp.Tensor [tokens, experts]
---@return npp.Tensor [tokens, 1]
function routing.row_sums(x)
  return (ops.apply("sum", { x }, { shape = { x.shape[1], 1 } }))
end

---@param scores npp.Tensor f32 [tokens, experts]
---@param k integer
---@return npp.Tensor chosen 1 at each token's k highest scores, and 0 elsewhere
function routing.top(scores, k)
  return ops.apply("rank", { scores }):less(k)
end

---Drops the choices for which an expert has no room. Each row of the batch has its own capacity,
---so its batch mates never matter.
---@param pass npp.Pass
---@param chosen npp.Tensor
---@param capacity number|npp.Tensor the latter [tokens, 1]
---@param priority? npp.Tensor above 0 just where `chosen` is; among equals the earlier token wins
---@return npp.Tensor chosen
function routing.limit(pass, chosen, capacity, priority)
  local stream = chosen.shape[1] --[[@as string]]
  local ahead = ops.apply("rank", { priority or chosen, pass:spans(stream, stream) })
  return ahead:less(capacity) * chosen
end

---Uniform between 0 and 1. Like dropout, it depends on the seed, the step, the row and the site.
---@param pass npp.Pass
---@param shape npp.Shape [tokens, columns]
---@param site string
---@return npp.Tensor
function routing.noise(pass, shape, site)
  local keys = pass:keys(shape[1] --[[@as string]])
  return (ops.apply("noise", { keys }, { shape = shape, salt = random.of_name(0, site) }))
end

---In training, multiplies each element by a number within `amount` of 1.
---@param pass npp.Pass
---@param x npp.Tensor
---@param amount number
---@param site string
---@return npp.Tensor
function routing.jitter(pass, x, amount, site)
  if not pass.dropout or amount == 0 then
    return x
  end
  local attrs = { scale = 2 * amount, shift = 1 - amount, dtype = x.dtype }
  return (ops.apply("unary", { routing.noise(pass, x.shape, site), x }, attrs))
end

---@class npp.Routes
---@field pass npp.Pass
---@field starts npp.Tensor i32 [experts + 1]: where each expert's slots begin
---@field private stream string
---@field private tokens npp.Tensor i32 [tokens, k]: the token in each slot
---@field private cells npp.Tensor i32 [tokens, k]: its place in [tokens, experts]
---@field private keys? npp.Tensor i32 [tokens, k]
local Routes = {}
Routes.__index = Routes

---@param pass npp.Pass
---@param chosen npp.Tensor
---@param k integer the most experts that a token has chosen
---@return npp.Routes
function routing.dispatch(pass, chosen, k)
  local stream = chosen.shape[1] --[[@as string]]
  local self, operands =
    { pass = pass, stream = stream }, { chosen, pass.dropout and pass:keys(stream) }
  self.tokens, self.cells, self.starts, self.keys =
    ops.apply("dispatch", operands, { shape = { stream, k } })
  return setmetatable(self, Routes)
end

---@param x npp.Tensor [tokens, width]
---@return npp.Tensor [tokens, k, width]: a row for each slot
function Routes:send(x)
  return self.pass:narrow(x):gather(self.tokens)
end

---Adds up each token's slots.
---@param y npp.Tensor [tokens, k, width]
---@param gates npp.Tensor [tokens, experts]: what each is multiplied by
---@param residual? npp.Tensor is added
---@return npp.Tensor f32 [tokens, width]
function Routes:combine(y, gates, residual)
  local weights = gates:reshape({ self.stream, gates.shape[2], 1 }):gather(self.cells)
  y = ops.apply("binary", { y, weights }, { fn = "multiply" })
  local attrs = { shape = { self.stream, y.shape[3] }, dtype = "f32" }
  return (ops.apply("scatter_add", { y, self.tokens, residual }, attrs))
end

---As `pass:add_dropout`, for an op whose rows are the slots.
---@param attrs table
---@param probability number?
---@param site string
---@return npp.Tensor? keys
function Routes:add_dropout(attrs, probability, site)
  return self.pass:add_dropout(attrs, probability, site, self.stream) and self.keys
end

---@param x npp.Tensor with a row for each slot
---@param probability number?
---@param site string
---@return npp.Tensor
function Routes:dropout(x, probability, site)
  local attrs = {}
  local keys = self:add_dropout(attrs, probability, site)
  return keys and ops.apply("dropout", { x, keys }, attrs) or x
end

return routing
