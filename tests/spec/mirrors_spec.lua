-- A trainable tensor with copies on other devices.
local mirrors = require "npp.mirrors"
local npp = require "npp"

describe("mirrors", function()
  it("sum the copies' gradients first, and then get the original's values", function()
    local function group(gradients)
      local tensors = {}
      for i, gradient in ipairs(gradients) do
        local place = { device = "cpu:" .. i - 1 }
        tensors[i] = npp.tensor({ 5, i }, place):requires_grad()
        tensors[i].grad:assign(npp.tensor({ gradient, i }, place))
      end
      return tensors
    end
    -- In f32, 1 survives only if the copies' large terms have cancelled before it is added.
    local groups = { group { 1, 1e9, -1e9 }, group { 2, 3 } }
    mirrors.sum(groups)
    mirrors.spread(groups)
    for g, sum in ipairs { { 1, 6 }, { 5, 3 } } do
      for i, tensor in ipairs(groups[g]) do
        assert.same({ 5, 1 }, tensor:tolist())
        assert.same(i == 1 and sum or { 0, 0 }, tensor.grad:tolist())
      end
    end
  end)
end)
