-- Training with frozen weights on disk. tests/cuda has host memory beside a GPU.
local expect = require "support.expect"
local files = require "npp.files"
local fixtures = require "support.fixtures"
local npp = require "npp"
local shell = require "support.shell"
local tiny = require "support.tiny"

local ROWS = tiny.rows(6)

local function two_stages(storage)
  local map = { [""] = "cpu:0" .. storage, ["model.norm"] = "cpu:1", lm_head = "cpu:1" .. storage }
  map["model.layers.1"] = "cpu:1" .. storage
  return map
end

-- The spill files that this process has open in a folder.
local function spills(folder)
  local _, count = shell.run("ls -l /proc/$PPID/fd"):gsub(folder:gsub("%p", "%%%0") .. "/", "")
  return count
end

describe("offload to disk", function()
  for _, quantize in ipairs { false, "int8", "nf4" } do
    for _, recompute in ipairs { false, true } do
      local name = "gives the resident model's bits in %s%s"
      it(name:format(quantize or "float", recompute and ", with recomputation" or ""), function()
        local function train(storage)
          local settings = { quantize = quantize or nil, device_map = two_stages(storage) }
          local model <close> = tiny.adapted("llama", settings)
          local options = { micro_batch_size = 1, gradient_checkpointing = recompute }
          local pipeline <close> = npp.pipeline(model, options)
          local optimizer <close> = npp.optim.adamw(model:trainable(), { learning_rate = 0.01 })
          local losses = {}
          for step = 1, 3 do
            losses[step] = pipeline:step(ROWS)
            optimizer:step()
          end
          assert.equal(storage ~= "", tiny.memory().disk ~= nil)
          local generated = model:generate({ 5, 6 }, { max_new_tokens = 4 })
          return { losses, tiny.flat(model, "tensor"), pipeline:evaluate(ROWS), generated }
        end
        assert.same(train "", train "+disk")
      end)
    end
  end

  it("can be switched on and off in a loaded model, which gives its memory back", function()
    local model <close> = tiny.adapted("llama-deep", { quantize = "nf4", device_map = "cpu:7" })
    local options = { micro_batch_size = 2 }
    local expected = fixtures.step(model, ROWS, options).loss
    local resident = tiny.memory()["cpu:7"]
    model:place { [""] = "cpu:7", ["model.layers"] = "disk" }
    assert.equal(resident, tiny.memory()["cpu:7"] + tiny.memory().disk)
    assert.equal(expected, fixtures.step(model, ROWS, options).loss)
    model:place "cpu:7"
    assert.same({ resident }, { tiny.memory()["cpu:7"], tiny.memory().disk })
    assert.equal(expected, fixtures.step(model, ROWS, options).loss)
  end)

  it("brings back a weight that is to be trained", function()
    local function step(storage)
      local model <close> = tiny.load("llama", { device_map = two_stages(storage) })
      model:load_weights()
      model:set_trainable { "model.layers.1.mlp.up_proj.weight" }
      return { fixtures.step(model, ROWS, { micro_batch_size = 1 }).loss, tiny.flat(model, "grad") }
    end
    assert.same(step "", step "+disk")
  end)

  it("keeps its file in offload_folder, under no name, until the model is closed", function()
    local folder = shell.scratch() .. "/not yet made"
    local model <close> =
      tiny.load("llama", { device_map = two_stages "+disk", offload_folder = folder })
    model:load_weights()
    assert.is_true(spills(folder) > 0)
    assert.same({}, files.list(folder))
    model:close()
    assert.equal(0, spills(folder))
    assert.is_nil(tiny.memory().disk)
  end)

  it("names a folder that cannot be used", function()
    local folder = tiny.file("a file", "") .. "/spill"
    expect.failure(function()
      local model <close> =
        tiny.load("llama", { device_map = two_stages "+disk", offload_folder = folder })
      model:load_weights()
    end, "a file")
  end)

  it("names the folder when there is no room, and goes on elsewhere", function()
    local code = [[
      local npp = require "npp"
      local settings = { device_map = { [""] = "cpu:0+disk" }, offload_folder = %q }
      local model = npp.load("tests/fixtures/models/llama-deep", settings)
      print(pcall(model.load_weights, model))
      model:place "cpu:0"
      print(#model:generate({ 5, 6 }, { max_new_tokens = 1 }), "tokens")]]
    local folder = shell.scratch()
    local command = "trap '' XFSZ; ulimit -f 32; %s -e %s"
    local output = shell.run(command:format(shell.npplua, shell.quote(code:format(folder))))
    assert.matches("cannot keep the offloaded weights in " .. folder, output, 1, true)
    assert.matches("3\ttokens", output)
  end)

  it("fails a step whose file cannot be read, and runs the next", function()
    local folder = shell.scratch()
    local settings = { device_map = two_stages "+disk", offload_folder = folder }
    local model <close> = tiny.adapted("llama", settings)
    local pipeline <close> = npp.pipeline(model, { micro_batch_size = 1 })
    local expected, copy = pipeline:evaluate(ROWS), shell.scratch() .. "/copy"
    local spill = shell.run(("find /proc/$PPID/fd -lname '%s/*'"):format(folder)):match "[^\n]+"
    assert(os.execute(("cat %s > %s && : > %s"):format(spill, copy, spill)))
    expect.failure(function()
      pipeline:step(ROWS)
    end, "cannot read the offloaded weights in " .. folder)
    assert(os.execute(("cat %s > %s"):format(copy, spill)))
    assert.equal(expected, pipeline:evaluate(ROWS))
  end)
end)
