-- Jobs in which an allocation fails; tests/faults/run.lua says what is asked of them.
-- NPP_FAULTS=N tries N allocations of each job.
local shell = require "support.shell"

local JOBS = { "add_lora", "generation", "load", "saving", "step" }

describe("a failing allocation", function()
  for memory, noun in pairs { device = "a device", c = "the C heap", lua = "Lua's heap" } do
    it(("on %s raises, leaks nothing, and leaves all usable"):format(noun), function()
      local command = "%s-faults tests/faults/run.lua %s %d"
      local output, status =
        shell.run(command:format(shell.npplua, memory, os.getenv "NPP_FAULTS" or 3))
      assert.equal(0, status, output)
      for _, job in ipairs { "data", "tokenizer" } do -- which use no device
        assert.matches(job .. (memory == "device" and ": 0 of 0" or ": [1-9]"), output)
      end
      for _, job in ipairs(JOBS) do
        assert.matches(job .. ": [1-9]", output)
      end
    end)
  end
end)
