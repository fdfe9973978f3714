-- A contrastive loss sees the rows of all the ranks.
local families = require "support.families"
local fixtures = require "support.fixtures"
local npp = require "npp"
local numbers = require "support.numbers"
local parallel = require "support.parallel"

local case = families.cases.clip
local expected = families.reference(case, case.variants[1])
for _, placed in ipairs { parallel.each_rank(), parallel.everywhere() } do
  local model <close> = families.model(case, placed)
  local step = fixtures.step(model, case.rows, { dropout = false, micro_batch_size = 2 })
  families.assert_step(expected, step, families.TOLERANCE)
  local pipeline <close> = npp.pipeline(model)
  numbers.assert_near(expected.loss, pipeline:evaluate(case.rows), families.TOLERANCE, "loss")
end
print(("rank %d is done"):format(npp.rank))
