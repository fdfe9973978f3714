-- Adapters and configs that have the module names of transformers 4.
local families = require "support.families"
local fixtures = require "support.fixtures"
local json = require "npp.json"
local safetensors = require "npp.safetensors"
local shell = require "support.shell"
local tables = require "npp.tables"

local CONFIG, WEIGHTS = "/adapter_config.json", "/adapter_model.safetensors"

-- transformers' own table of renamings, backwards.
local function old_vit(name)
  name = name:gsub("%.layers%.", ".encoder.layer."):gsub("q_proj", "attention.query")
  name = name:gsub("k_proj", "attention.key"):gsub("v_proj", "attention.value")
  name = name:gsub("o_proj", "output.dense"):gsub("mlp%.fc1", "intermediate.dense")
  return (name:gsub("mlp%.fc2", "output.dense"))
end

local function old_tower(name)
  return (name:gsub("^base_model%.model%.", "%0text_model."))
end

local function adapted(config)
  local model <close>, paths = families.base(families.cases.vit), {}
  model:add_lora(config)
  for i, module in ipairs(model.adapter.modules) do
    paths[i] = ("%s %d"):format(module.path, model.adapter.layers[module].A.shape[1])
  end
  return paths, model.adapter.config
end

describe("the names of transformers 4", function()
  for name, old in pairs {
    vit = { old_vit, { "query", "value", "projection", "0.output.dense", "1.output.dense" } },
    deit = { old_vit, [[.*\.(query|value)]] },
    ["deit-teacher"] = { old_vit, { "attention.output.dense", "intermediate.dense" } },
    ["clip-text"] = { old_tower },
  } do
    it("load in an adapter of " .. name .. ", which is saved with the present ones", function()
      local case, folder, again = families.cases[name], shell.scratch(), shell.scratch()
      local tensors, source = {}, case.folder .. "/adapter"
      for key, tensor in pairs(safetensors.load(source .. WEIGHTS)) do
        tensors[old[1](key)] = tensor
      end
      safetensors.save(folder .. WEIGHTS, tensors)
      local config = json.read(source .. CONFIG)
      json.write(folder .. CONFIG, tables.merge(config, { target_modules = old[2] }))
      local model <close> = families.base(case)
      model:load_adapter(folder, { trainable = true })
      families.assert_reference(case, case.variants[1], model)
      model:save_adapter(again)
      for key in pairs(safetensors.index(source .. WEIGHTS)) do
        assert.is_not_nil(safetensors.index(again .. WEIGHTS)[key], key)
      end
    end)
  end

  it("select in a config what the present ones do", function()
    local present = { target_modules = { "q_proj", "v_proj" } }
    assert.same(adapted(present), (adapted { target_modules = { "query", "value" } }))
    local paths, config = adapted {
      target_modules = { "key", "dense" },
      exclude_modules = { "intermediate.dense" },
      layers_to_transform = 1,
      layers_pattern = "layer",
      rank_pattern = { ["attention.output.dense"] = 3 },
      modules_to_save = { "layer.0.intermediate" },
    }
    local block = "vit.layers.1."
    assert.same(
      { block .. "attention.k_proj 8", block .. "attention.o_proj 3", block .. "mlp.fc2 8" },
      paths
    )
    assert.same({ "vit.layers.0.mlp.fc1", "classifier" }, config.modules_to_save)
  end)

  it("may come with the task type that peft has for a model without a head", function()
    local model <close> = fixtures.model(families.cases.clip.folder)
    model:add_lora { task_type = "FEATURE_EXTRACTION" }
    assert.equal("FEATURE_EXTRACTION", model.adapter.config.task_type)
  end)
end)
