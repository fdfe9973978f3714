-- Every family and head, against transformers + peft. tests/reference/README.md says how to add a
-- case; tests/cuda and tests/real run the same table. Choose some with --filter=GROUP/CASE.
local families = require "support.families"
local fixtures = require "support.fixtures"
local json = require "npp.json"
local numbers = require "support.numbers"
local shell = require "support.shell"

local THREE = { "cpu:4", "cpu:5", "cpu:6" } -- no other spec leaves anything on these

local function quantized_modules(model)
  local paths, trained = {}, {}
  for _, parameter in ipairs(model:trainable()) do
    trained[parameter.name] = true
  end
  for _, parameter in ipairs(model:parameters()) do
    if parameter.tensor.dtype == model.quantize and not trained[parameter.name] then
      paths[#paths + 1] = parameter.name:gsub("%.weight$", "")
    end
  end
  table.sort(paths)
  return paths
end

local function trainable_names(model)
  local names = {}
  for _, parameter in ipairs(model:trainable()) do
    names[parameter.name] = parameter.tensor:count()
  end
  return names
end

for _, case in ipairs(families.cases) do
  describe(case.title, function()
    for _, variant in ipairs(case.variants) do
      it(variant.name .. " logits, loss and gradients are the reference's", function()
        local quantize = variant.name ~= "float" and variant.name or nil
        local model <close> = families.model(case, { quantize = quantize })
        if quantize then
          assert.same(case.quantized, quantized_modules(model))
        end
        families.assert_reference(case, variant, model)
      end)
    end

    it("dropout sites, generated ids and merged weights are the reference's", function()
      local model <close> = families.model(case)
      assert.same(case.dropout, families.dropout_rates(model, case.rows))
      families.assert_generations(case, model)
      local folder = shell.scratch()
      model:save_merged(folder, { dtype = "f32", verbose = false })
      local merged <close> = fixtures.model(folder, case.options)
      local expected = families.reference(case, case.variants[1]).logits
      numbers.assert_near(
        expected,
        families.logits(merged, case.rows),
        families.TOLERANCE,
        "merged"
      )
    end)

    it("three devices equal one and peak as planned, with the head at either end", function()
      local expected = families.whole_step(case)
      families.assert_split(case, THREE, 1, expected)
      families.assert_split(case, THREE, 3, expected)
    end)

    if case.has_default_targets then
      it("a new adapter trains what peft's does", function()
        local model <close> = families.base(case)
        model:add_lora { r = json.read(case.folder .. "/adapter/adapter_config.json").r }
        local expected = {}
        for _, entry in ipairs(case.trainable) do
          expected[entry[1]] = entry[2]
        end
        assert.same(expected, trainable_names(model))
      end)
    else
      it("takes an adapter with no target_modules", function()
        local model <close> = families.base(case)
        assert.is_true(#model:add_lora({ r = 2 }):trainable() > 0)
      end)
    end
  end)
end
