-- For each case of the table of families: after a step of training here, a live peft loads our
-- adapter, and transformers our merged checkpoint. It is opt-in; see tests/reference/README.md.
local families = require "support.families"
local fixtures = require "support.fixtures"
local json = require "npp.json"
local judge = require "support.judge"
local npp = require "npp"
local numbers = require "support.numbers"
local shell = require "support.shell"

local ONLY = os.getenv "NPP_CASES" or "" -- a Lua pattern for "GROUP/CASE:"

-- Returns the folder for the judge, and our logits.
local function train_and_save(case)
  local model <close>, folder = families.model(case), shell.scratch()
  local optimizer <close> = npp.optim.adamw(model:trainable(), { learning_rate = 1e-2 })
  fixtures.step(model, case.rows, nil, families.loss_of(model))
  optimizer:step()
  model:save_adapter(folder .. "/adapter")
  model:save_merged(folder .. "/merged", { dtype = "f32", verbose = false })
  json.write(folder .. "/request.json", { group = case.group, name = case.name })
  return { folder = folder, logits = families.logits(model, case.rows) }
end

local by_python = {}
for _, case in ipairs(families.cases) do
  if case.title:find(ONLY) then
    by_python[case.python] = by_python[case.python] or {}
    table.insert(by_python[case.python], case)
  end
end

for variable, cases in pairs(by_python) do
  local python = judge.python(variable)
  local test, saved = python and it or pending, {}
  describe("the reference that " .. variable .. " runs loads our files for", function()
    lazy_setup(function()
      local folders = {}
      for _, case in ipairs(python and cases or {}) do
        saved[case] = select(2, pcall(train_and_save, case))
        folders[#folders + 1] = saved[case].folder
      end
      judge.run(python or "true", folders)
    end)

    for _, case in ipairs(cases) do
      test(case.title .. " the adapter and the merged checkpoint", function()
        local answer = judge.answer(assert(saved[case].folder, saved[case]))
        for _, name in ipairs { "logits", "merged_logits" } do
          numbers.assert_near(answer[name], saved[case].logits, families.TOLERANCE, name)
        end
      end)
    end
  end)
end
