-- `npplua bench --targets`: that it compares the right measurements. No speed is asserted.
local json = require "npp.json"
local shell = require "support.shell"
local tiny = require "support.tiny"

describe("the benchmark of the targets", function()
  local model, calls = tiny.with_tokenizer(), shell.scratch() .. "/calls"
  local peer = tiny.file(
    "peer.sh",
    ([[echo "$*" >> %s
    while [ $# -gt 0 ]; do [ "$1" = --batches ] && cp "$2" %s.json; shift; done
    echo '{"tokens_per_s": 4, "peak_mib": 1, "startup_s": 1000}']]):format(calls, calls)
  )

  local function bench(words)
    local command = "%s bench %s --json --steps 2 --peer 'sh %s' --targets %s"
    local output, status = shell.run(command:format(shell.npplua, model, peer, words))
    local results = {}
    for line in output:gmatch "%b{}" do
      results[#results + 1] = json.decode(line, "the output")
      results[results[#results].goal] = results[#results]
    end
    return results, status, output
  end

  it("holds each ratio to its bound, and gives the peer the same job", function()
    local results = bench "\"memory peer's\" 'nf4 start-up' '4x256 all nf4 compiled'"
    assert.equal(3, #results)
    assert.is_false(results["memory / peer's"].met)
    assert.is_true(results["nf4 start-up / peer's"].met)
    local speed = results["nf4 / peer compiled"]
    assert.near(speed.value * 4, tonumber(speed.detail:match "^(%d+) / 4 tokens/s$"), 1)
    local commands = shell.run("cat " .. calls)
    assert.matches("--batch 4 --length 256 --steps 2 --all-linear --compile\n", commands, 1, true)
    assert.equal(1, select(2, commands:gsub(" nf4 ", ""))) -- two targets share that measurement
  end)

  it("counts the padding of the very batches that the peer gets", function()
    local detail, real, padded = bench("fortunes")[1].detail, 0, 0
    for step, rows in ipairs(json.read(calls .. ".json")) do
      assert.equal(16, #rows)
      local longest = 0
      for _, ids in ipairs(step > 1 and rows or {}) do
        real, longest = real + #ids, math.max(longest, #ids)
      end
      assert.is_true(longest <= 256)
      padded = padded + 16 * longest
    end
    assert.near(100 - 100 * real / padded, tonumber(detail:match "(%d+)%% of the peer's"), 0.5)
  end)

  it("says when no target is named", function()
    local _, status, output = bench "nothing"
    assert.equal(1, status)
    assert.matches("no target has those words", output)
  end)
end)
