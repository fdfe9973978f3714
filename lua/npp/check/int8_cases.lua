-- The op cases of a linear layer by LLM.int8.
local operands = require "npp.check.operands"

local floats, weight, reused = operands.floats, operands.weight, operands.reused

-- Tokens, outputs, inputs and the threshold. The elements of x are within 1.75 of zero, so the
-- thresholds make outliers of no column, of a few, of most, or of all.
local LAYERS = {
  { 0, 5, 7, 6 },
  { 1, 3, 1, 6 },
  { 1, 70, 131, 1.6 },
  { 1, 96, 128, 1.7 },
  { 7, 33, 17, 1.7 },
  { 5, 16, 64, 1e-3 },
  { 13, 40, 192, math.huge },
  { 35, 48, 144, 1.72 },
  { 2051, 8, 16, 1.7497 },
  { 261, 275, 320, 1.7495, large = true },
  { 33, 19, 4099, 1.749, large = true },
}
local FLOATS = { "f32", "bf16", "f16" }

---@param add fun(op: string, inputs: table, attrs?: table, case?: table)
return function(add)
  for number, layer in ipairs(LAYERS) do
    local t, n, k, threshold = table.unpack(layer)
    local compute = FLOATS[number % 3 + 1]
    local x, w = floats({ t, k }, compute), weight(n, k, "int8")
    add("linear", { x, w }, { threshold = threshold, dtype = "f32" }, { large = layer.large })

    local rank = number == 5 and 70 or 8
    local u, v = floats({ t, rank }, compute), weight(n, rank)
    local addend = number % 2 == 0 and reused(floats({ t, n }, compute)) or floats { t, n }
    local attrs = { threshold = threshold, compute = compute, dtype = compute, scale = 0.5 }
    add("linear", { x, w, false, u, v, floats { n }, addend }, attrs, { large = layer.large })
  end
end
