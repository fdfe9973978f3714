-- A checkpoint whose hashes are right, but whose fields are not, is refused by the field's name.
local core = require "npp.core"
local expect = require "support.expect"
local files = require "npp.files"
local json = require "npp.json"
local npp = require "npp"
local runs = require "support.runs"
local shell = require "support.shell"
local structure = require "npp.structure"
local tiny = require "support.tiny"

describe("an outline", function()
  local OUTLINE = { sizes = { structure.integer(1) }, ["names?"] = { ["*"] = "string" } }

  it("takes what fits it, and other fields", function()
    assert.has_no_error(function()
      structure.check("it", { sizes = {}, other = true }, OUTLINE)
      structure.check("it", { sizes = { 1 }, names = { a = "b" } }, OUTLINE)
    end)
  end)

  for message, value in pairs {
    ["it must be a table, not 1"] = 1,
    ["it.sizes is required"] = {},
    ["it.sizes[2] must be at least 1, not 0"] = { sizes = { 1, 0 } },
    ["it.sizes must be a list, and has the key 'a'"] = { sizes = { a = 1 } },
    ["it.names.a must be a string, not 1"] = { sizes = {}, names = { a = 1 } },
    ["it.names: a key must be a string, not 1"] = { sizes = {}, names = { "a" } },
  } do
    it("says: " .. message, function()
      assert.has_error(function()
        structure.check("it", value, OUTLINE)
      end, message)
    end)
  end
end)

describe("a checkpoint with an edited field", function()
  for message, edit in pairs {
    ["record.base is required"] = { "state.json", '"base"', '"other"' },
    ["record.optimizers[1].updates must be"] = { "state.json", '"updates": 4', '"updates": []' },
    ["record.pipeline.choices.tokens must be"] = { "state.json", '"tokens": 54', '"tokens": -1' },
    ["trainer.best.step is required"] = { "state.json", '"step": 2', '"other": 2' },
    ["trainer.name cannot name a folder"] = { "state.json", '"name": "2', '"name": "../2' },
    ["metrics.jsonl, line 3: figures.step must"] = { "metrics.jsonl", '"step": 3', '"step": ""' },
  } do
    it("says: " .. message, function()
      local folder, name, old, new = shell.scratch() .. "/copy", table.unpack(edit)
      files.copy("tests/fixtures/checkpoints/version-1/checkpoint-4", folder)
      local path, manifest = folder .. "/" .. name, json.read(folder .. "/checkpoint.json")
      local text = files.read(path):gsub(old, new)
      files.write(path, text)
      manifest.files[name] = { bytes = #text, sha256 = core.hash_file(path, "sha256", "") }
      json.write(folder .. "/checkpoint.json", manifest)
      expect.failure(function()
        runs.train { resume = folder, eval_data = npp.data.from(tiny.rows(3)) }
      end, folder, message)
    end)
  end
end)
