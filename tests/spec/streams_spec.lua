-- What npplua writes to terminals and pipes, and what it does when it cannot.
local files = require "npp.files"
local runs = require "support.runs"
local shell = require "support.shell"

local function on_terminal(code, variables)
  local command = shell.quote(("%s -e %s"):format(shell.npplua, shell.quote(code)))
  local launch = "env -u NO_COLOR SHELL=/bin/sh %s timeout 60 script -qec %s /dev/null </dev/null"
  return (shell.run(launch:format(variables, command)):gsub("\r\n", "\n"))
end

-- Each reading of the clock is later by enough for a bar to be drawn.
local HURRIED =
  [[local now = 0; require("npp.core").clock = function() now = now + 20; return now end ]]

describe("a terminal", function()
  local code = HURRIED
    .. [[
    local bar <close> = require("npp.progress").new("work", 2)
    bar:update(1)
    require("npp").data.from({ { input_ids = { 1, 2 } } }):show()]]

  it("has a bar and colours, unless NO_COLOR or TERM=dumb says otherwise", function()
    assert.matches("\rwork.*\27%[K.*\27%[32m", on_terminal(code, "TERM=xterm"))
    assert.matches(
      "^\rwork[^\27]*\27%[K[^\27]*«2»[^\27]*$",
      on_terminal(code, "TERM=xterm NO_COLOR=1")
    )
    assert.matches("^work[^\27\r]*«2»\n$", on_terminal(code, "TERM=dumb"))
    assert.matches("^work[^\27\r]*«2»\n$", (shell.lua(code, "TERM=xterm")))
  end)

  it("gets no commands from the text in a result, a bar, a warning or an error", function()
    local output = on_terminal(HURRIED .. [[
      local text = "a\27[2J\u{9B}\r"
      print(text, "\27[1mbold\27[0m", nil)
      require("npp.progress").new(text, 2):update(1)
      require("npp.errors").warn("%s", text)
      error(text)]], "TERM=dumb")
    assert.equal(4, select(2, output:gsub("a\\x1b%[2J\\x9b\\x0d", "")), output)
    assert.matches("\t\27[1mbold\27[0m\tnil\n", output, 1, true)
  end)
end)

describe("standard output", function()
  it("gets nothing from the trainer", function()
    local folder = shell.scratch()
    local train = runs.command(HURRIED .. "runs.train { disable_tqdm = false, max_steps = 2 }")
    local progress = shell.run(("(%s) >%s/out"):format(train, folder))
    assert.equal("", files.read(folder .. "/out"))
    assert.matches("^[^\27\r]*100%%[^\27\r]*$", progress)
  end)

  it("fails the program if it is full or closed", function()
    for _, words in ipairs {
      "--version >/dev/full",
      "-e 'io.write(1) os.exit(0)' >/dev/full",
      "-e 'local file = io.tmpfile() print(1)' >&-",
    } do
      local result = { shell.run(shell.npplua .. " " .. words) }
      assert.same({ "npplua: cannot write to standard output\n", 1 }, result, words)
    end
    assert.equal(3, select(2, shell.run(shell.npplua .. " -e 'print(1) os.exit(3)' >/dev/full")))
  end)

  local function into_head(command)
    local line = "{ (%s); echo $? >&2; } | head -1"
    return (shell.run(("env --default-signal=PIPE sh -c " .. shell.quote(line:format(command)))))
  end

  it("ends a script quietly when its reader leaves", function()
    assert.equal("1\n141\n", into_head(shell.npplua .. " -e 'for i = 1, 1e7 do print(i) end'"))
  end)

  it("lets a run finish and save when its reader leaves", function()
    local folder = shell.scratch()
    local output = into_head(runs.command(([[
      local talker = { on_step_end = function() for i = 1, 30000 do print(i) end end }
      runs.train { output_dir = %q, max_steps = 2, callbacks = { talker } }]]):format(folder)))
    assert.equal("1\nnpplua: cannot write to standard output\n1\n", output)
    assert.is_true(#runs.adapter(folder) > 0)
  end)
end)
