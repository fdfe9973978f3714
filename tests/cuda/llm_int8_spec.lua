-- LLM.int8 on cuBLASLt, against bitsandbytes. ops_spec.lua and plan_spec.lua have its op cases.
local cuda = require "cuda.support"
local llm_int8 = require "support.llm_int8"

describe("LLM.int8", function()
  for _, gpus in ipairs { "75,75", "90,90" } do
    it(
      "equals bitsandbytes on " .. gpus,
      cuda.on(gpus, function()
        for _, name in ipairs(llm_int8.LAYERS) do
          llm_int8.check_layer(name, "cuda:0")
        end
        llm_int8.check_model("llama", { "cuda:0" })
        llm_int8.check_model("opt", { "cuda:0", "cuda:1" })
      end)
    )
  end

  it(
    "has a plan that is the peak",
    cuda.on("86,90", function()
      llm_int8.check_plan { "cuda:0", "cuda:1" }
    end)
  )
end)
