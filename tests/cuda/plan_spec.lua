-- Plans on GPUs: exact to the byte, and the same for a described GPU as for the real one.
local Graph = require "npp.graph"
local Tensor = require "npp.tensor"
local check = require "npp.check"
local configs = require "support.configs"
local cuda = require "cuda.support"
local jobs = require "support.jobs"
local ops = require "npp.ops"

local function test(name, gpus, body, environment)
  it(name, cuda.on(gpus, body, { environment = environment }))
end

describe("a plan", function()
  for n, gpus in ipairs { "86,86,86", "80,86,90", "90,90", "89,89,89,89" } do
    test("peaks where the engine does in 50 random jobs, on " .. gpus, gpus, function()
      local seen = jobs.check_many(50, 1000 * n, cuda.names((#gpus + 1) // 3), 12)
      assert.is_true(seen.offloaded > 0 and seen.pipelined > 0 and seen.recomputed > 0)
    end)
  end
end)

-- The arena of a program of one op, whose operands and results are tensors: the op's scratch.
local function scratch_of(case, device)
  local function declared(operands)
    local tensors = {}
    for i, operand in ipairs(operands) do
      tensors[i] = operand and Tensor.declare(device, operand.dtype, operand.shape)
    end
    return tensors
  end
  local attrs = { into = case.into and declared(case.into) }
  for name, value in pairs(case.attrs) do
    attrs[name] = value
  end
  local inputs = declared(case.inputs)
  if case.prepare then -- attention's backward pass reads what its forward pass gave
    inputs[6] = Tensor.declare(device, "f32", { inputs[1].shape[1], attrs.heads })
  end
  local graph <close> = Graph.new(device)
  local results = graph:record(function()
    return { ops.apply(case.op, inputs, attrs) }
  end)
  for _, result in ipairs(case.into and {} or results) do
    graph:keep(result)
  end
  local program <close> = graph:compile()
  return program:arenas(1)[device]
end

describe("a described GPU", function()
  for _, architecture in ipairs { "75", "86", "90" } do
    test(
      "has the kernels' scratch in every op case, on sm_" .. architecture,
      architecture,
      function()
        local needy = 0
        for _, case in ipairs(check.cases) do
          local real = scratch_of(case, "cuda:0")
          assert.equal(real, scratch_of(case, "cuda:0@sm" .. architecture), case.name)
          needy = needy + (real > 0 and 1 or 0)
        end
        assert.is_true(needy > 100)
      end
    )
  end

  test("has the real one's plan for a full-sized model", "75,75", function()
    local function figures(devices)
      local map =
        { [""] = 0, ["transformer.h.27"] = "1+cpu", ["transformer.ln_f"] = 1, lm_head = 1 }
      local settings = { devices = devices, device_map = map, quantize = "int8" }
      settings.max_memory = { [0] = "10GiB", [1] = "10GiB" }
      local model <close> = configs.model("gpt-j-6b", settings, { r = 16, lora_dropout = 0.1 })
      local plan = model:plan {
        max_length = 550,
        micro_batch_size = 2,
        gradient_checkpointing = true,
        max_new_tokens = 64,
      }
      assert.is_true(plan.devices[1].dequantized_bytes > 1 << 30)
      return { plan.devices[1].phases, plan.devices[2].phases, plan.devices[2].workspace_bytes }
    end
    assert.same(figures "2x80GiB/sm75", figures "cuda:0,cuda:1")
  end, "NPP_DOUBLE_MEBIBYTES=16384")
end)
