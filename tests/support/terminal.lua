-- An npplua in a real pseudo-terminal, which specs type into. Reading blocks until the awaited text
-- comes, and a child that hangs is ended by `timeout`.
local shell = require "support.shell"

local Terminal = {}
Terminal.__index = Terminal

-- Starts it, and waits for `first`, by default its prompt. `home` is its home folder.
function Terminal.open(arguments, home, first)
  home = home or shell.scratch()
  local keys = shell.scratch() .. "/keys"
  assert(os.execute("mkfifo " .. shell.quote(keys)))
  local command = ("stty cols 200 rows 50; echo $$; exec %s %s"):format(
    shell.npplua,
    arguments or ""
  )
  local launch = "env -u XDG_STATE_HOME -u NPP_HISTORY HOME=%s SHELL=/bin/sh TERM=xterm "
    .. "timeout 120 script -qfec %s /dev/null <%s 2>&1"
  local screen = io.popen(launch:format(shell.quote(home), shell.quote(command), shell.quote(keys)))
  local self = { home = home, screen = assert(screen), keys = assert(io.open(keys, "w")) }
  setmetatable(self, Terminal)
  self.process = self:await("\n"):match "%d+"
  self.greeting = self:await(first or "\n> ")
  return self
end

function Terminal:press(keys)
  assert(self.keys:write(keys))
  assert(self.keys:flush())
end

-- What is printed up to the end of one of the texts, without carriage returns.
function Terminal:await(...)
  local characters = {}
  while true do
    local character = self.screen:read(1)
    if not character then
      error(("it ended before printing %q:\n%s"):format(..., table.concat(characters)), 2)
    end
    characters[#characters + 1] = character ~= "\r" and character or nil
    for _, text in ipairs { ... } do
      if table.concat(characters, "", math.max(#characters - #text + 1, 1)) == text then
        return table.concat(characters)
      end
    end
  end
end

-- Types a line, and returns what it printed and the next prompt.
function Terminal:enter(line)
  self:press(line .. "\r")
  local text = self:await("\n> ", "\n>> ", "\npaused> ", "\npaused>> ")
  return text:match "^[^\n]*(.*)\n":sub(2), text:match "[^\n]*$"
end

-- Types a line, and raises unless it prints nothing.
function Terminal:run(line)
  local printed = self:enter(line)
  assert(printed == "", printed)
end

-- Leaves with Ctrl-D, and returns the exit status.
function Terminal:leave()
  self:press "\4"
  return self:wait()
end

function Terminal:wait()
  self.rest = self.screen:read "a"
  self.keys:close()
  return (select(3, self.screen:close()))
end

-- Ends a child that is still there.
function Terminal:__close()
  if io.type(self.keys) == "file" then
    shell.run("kill -KILL " .. self.process)
    self.keys:close()
    self.screen:close()
  end
end

return Terminal
