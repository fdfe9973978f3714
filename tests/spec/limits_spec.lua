-- docs/limits.md; the inputs are in tests/faults/past_limits.lua.
local shell = require "support.shell"
local usage = require "support.usage"

describe("an input just past a stated limit", function()
  it("is refused, under a cap on memory and on time", function()
    local caps = "ulimit -v 524288 && ulimit -t 30 &&"
    caps = usage.is_sanitized() and "" or caps -- a sanitizer reserves terabytes
    local output, status =
      shell.run(("%s %s tests/faults/past_limits.lua"):format(caps, shell.npplua))
    assert.equal(0, status, output)
    assert.matches("(%d%d) of %1 were refused", output)
  end)
end)
