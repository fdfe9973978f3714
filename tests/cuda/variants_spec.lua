-- Each kind of adapter, and training of the base itself, gives the reference's results on GPUs.
local cuda = require "cuda.support"
local fixtures = require "support.fixtures"
local variants = require "support.variants"

describe("on two GPUs, with the head in chunks", function()
  for _, case in ipairs(variants.cases) do
    local run = case.runs[#case.runs]
    it(
      run.name,
      cuda.on("75,86", function()
        local devices = cuda.names(2)
        local options =
          { quantize = run.quantize, devices = devices, device_map = fixtures.runs_on(devices) }
        local model <close> = variants.model(case, options)
        model.net.head.chunk_words = 40
        variants.assert_run(case, run, model)
      end)
    )
  end
end)
