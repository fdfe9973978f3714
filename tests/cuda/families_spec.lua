-- The table of families and heads (see tests/spec/families_spec.lua), on GPUs.
local cuda = require "cuda.support"
local families = require "support.families"

local GPUS = cuda.names(3)

for i, case in ipairs(families.cases) do
  -- The double is slow, so the cases take turns at the quantizations and at the head's place.
  local variant, head = case.variants[i % #case.variants + 1], i % 2 == 0 and 1 or 3
  local title = "%s %s is the reference's, and three GPUs equal one CPU and peak as planned"
  it(
    title:format(case.title, variant.name),
    cuda.on("75,86,90", function()
      families.assert_split(case, GPUS, head, families.whole_step(case))
      local quantize = variant.name ~= "float" and variant.name or nil
      local model <close> = families.model(case, { devices = { GPUS[2] }, quantize = quantize })
      families.assert_reference(case, variant, model)
      if not quantize then
        families.assert_generations(case, model)
      end
    end)
  )
end
