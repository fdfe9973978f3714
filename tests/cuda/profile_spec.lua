-- A profile on GPUs has the devices' own times, which are on the double's simulated clock.
local cuda = require "cuda.support"
local fixtures = require "support.fixtures"
local npp = require "npp"

describe("npp.profile", function()
  local function measure()
    local model <close> = cuda.model("llama", { devices = cuda.names(2) })
    local pipeline <close> = npp.pipeline(model, { micro_batch_size = 1 })
    local function busy()
      return cuda.state(0).busy_seconds + cuda.state(1).busy_seconds
    end
    pipeline:step(fixtures.batch_rows)
    local before = busy()
    local profile = npp.profile(function()
      pipeline:step(fixtures.batch_rows)
    end)
    local kernels, ops, actions = busy() - before, 0, 0
    for _, row in ipairs(profile:rows "device") do
      ops = ops + row.seconds
    end
    for _, action in ipairs(profile.actions) do
      actions = actions + action.stop - action.start
      for _, op in ipairs(action.ops or {}) do
        assert.truthy(action.start <= op.start and op.start <= op.stop and op.stop <= action.stop)
      end
    end
    assert.equal(2, #profile:rows "device")
    assert.truthy(kernels > 0 and kernels <= ops * 1.001 and ops <= actions * 1.001)
  end
  it("times each op with events, inside its action", cuda.on("80,80", measure))
end)
