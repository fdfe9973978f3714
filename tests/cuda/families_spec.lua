-- The table of families and heads (see tests/spec/families_spec.lua), on GPUs.
local cuda = require "cuda.support"
local families = require "support.families"

local GPUS = cuda.names(3)
local CASES_PER_MACHINE = 16 -- a machine is a process, which costs as much as a case

-- The double is slow, so the cases take turns at the quantizations and at the head's place.
local function check(case, turn)
  families.assert_split(case, GPUS, turn % 2 == 0 and 1 or 3, families.whole_step(case))
  local variant = case.variants[turn % #case.variants + 1]
  local quantize = variant.name ~= "float" and variant.name or nil
  local model <close> = families.model(case, { devices = { GPUS[2] }, quantize = quantize })
  families.assert_reference(case, variant, model)
  if not quantize then
    families.assert_generations(case, model)
  end
end

describe("a GPU gives the reference's numbers; three equal one CPU and peak as planned:", function()
  for first = 1, #families.cases, CASES_PER_MACHINE do
    local last = math.min(first + CASES_PER_MACHINE - 1, #families.cases)
    local function check_all()
      for i = first, last do
        local ok, problem = pcall(check, families.cases[i], i)
        assert(ok, ("%s %s"):format(families.cases[i].title, problem))
      end
    end
    local title = ("%s to %s"):format(families.cases[first].name, families.cases[last].name)
    it(title, cuda.on("75,86,90", check_all))
  end
end)
