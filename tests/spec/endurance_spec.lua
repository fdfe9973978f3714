-- A long run that evaluates, saves and generates. NPP_STEPS=10000 gives it its full length.
local core = require "npp.core"
local npp = require "npp"
local runs = require "support.runs"
local tiny = require "support.tiny"
local usage = require "support.usage"

local STEPS = math.tointeger(os.getenv "NPP_STEPS" or 200)
local PERIOD = math.min(STEPS // 10, 100)

describe("a long run", function()
  it("keeps its memory, descriptors and threads flat", function()
    local watcher, first, last = {}, nil, nil
    function watcher.on_step_end(run)
      if run.step % PERIOD == PERIOD // 2 then
        run.model:generate({ 5, 6 }, { max_new_tokens = 4, do_sample = true })
      elseif run.step % PERIOD == PERIOD - 1 and run.step > 2 * PERIOD then -- it has saved twice
        local engine, descriptors = usage.engine(), usage.descriptors() -- with no help from Lua
        usage.collect()
        core.trim_heap()
        last = {
          held = { engine = engine, descriptors = descriptors, threads = usage.threads() },
          heap = collectgarbage "count" * 1024 // 1,
          resident = usage.resident(),
        }
        first = first or last
        assert.same(first.held, last.held)
      end
    end
    runs.train {
      max_steps = STEPS,
      batch_size = 2,
      learning_rate = 1e-3,
      eval_data = npp.data.from(tiny.rows(3)),
      eval_steps = PERIOD,
      save_steps = PERIOD,
      save_total_limit = 2,
      callbacks = { watcher },
    }
    assert.is_true(first ~= last)
    local heap, resident = last.heap - first.heap, last.resident - first.resident
    local growth = ("Lua's heap grew by %d bytes, and resident memory by %d"):format(heap, resident)
    if os.getenv "NPP_STEPS" then
      print(("%s, from %d"):format(growth, first.resident))
    end
    assert.is_true(heap < 16 << 10, growth)
    assert.is_true(usage.is_sanitized() or resident < 2 << 20, growth)
  end)
end)
