-- Weights that stream to a GPU from host memory or from disk.
local cuda = require "cuda.support"
local npp = require "npp"
local tiny = require "support.tiny"

describe("offloaded weights", function()
  for _, storage in ipairs { "cpu", "disk" } do
    it(
      "on " .. storage .. " give the CPU's loss and gradients",
      cuda.on("86,86", function()
        local map = { [""] = "cuda:0+" .. storage, ["model.layers.1"] = "cuda:1+" .. storage }
        map["model.norm"], map.lm_head = "cuda:1", "cuda:1"
        cuda.assert_step("llama", { device_map = map, quantize = "nf4" })
        cuda.assert_step("llama", { device_map = map }, { gradient_checkpointing = true })
      end)
    )
  end

  it(
    'stream from "cpu" in a map as accelerate writes it, and leave the GPU',
    cuda.on("86", function()
      local map = { [""] = 0, ["model.layers"] = "cpu" }
      local resident = cuda.step("llama-deep", { devices = { 0 }, quantize = "int8" })
      local streamed =
        cuda.step("llama-deep", { devices = { 0 }, device_map = map, quantize = "int8" })
      assert.same({ resident.loss, resident.gradients }, { streamed.loss, streamed.gradients })
      assert.is_nil(streamed.report.busy["cpu:0"])
      local model <close> = tiny.load("llama-deep", { device_map = map })
      model:load_weights()
      local split = tiny.memory()
      model:place(0)
      assert.same({ ["cuda:0"] = split["cuda:0"] + split.cpu }, tiny.memory())
    end)
  )

  it(
    "are left intact by a step that fails while they arrive",
    cuda.on("86", function()
      local model <close> = tiny.adapted("llama-deep", { device_map = { [""] = "cuda:0+cpu" } })
      local pipeline <close> = npp.pipeline(model)
      local expected = pipeline:evaluate(tiny.rows(2))
      cuda.inject(0, "refused_launch", 20)
      assert.is_false(pcall(pipeline.step, pipeline, tiny.rows(2)))
      assert.equal(expected, pipeline:evaluate(tiny.rows(2)))
    end)
  )
end)
