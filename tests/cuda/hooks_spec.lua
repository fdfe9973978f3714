-- Hooks on modules that run on GPUs.
local cuda = require "cuda.support"
local expect = require "support.expect"
local npp = require "npp"
local tiny = require "support.tiny"

describe("a hook on a GPU", function()
  local function read(devices)
    local model <close> = tiny.adapted("llama", { devices = devices, device_map = "balanced" })
    local pipeline <close> = npp.pipeline(model, { micro_batch_size = 1 })
    local values, places = {}, {}
    local loss = pipeline:step(tiny.rows(2))
    model:hook({ "layers.*", "down_proj" }, function(activations, reading)
      table.move(activations:tolist(), 1, activations:count(), #values + 1, values)
      places[reading.device] = true
    end)
    for _ = 1, 3 do -- later steps are replayed
      assert.equal(loss, pipeline:step(tiny.rows(2)))
    end
    return values, places
  end

  it(
    "reads what it does on the CPU, and leaves the loss",
    cuda.on("86,86", function()
      local values, places = read { "cuda:0", "cuda:1" }
      assert.same({ ["cuda:0"] = true, ["cuda:1"] = true }, places)
      expect.near(read { "cpu:0" }, values, 1e-4)
    end)
  )
end)
