-- npp.hold_signals: makes Ctrl-C and SIGTERM wait until a loop has saved its work.
local core = require "npp.core"
local errors = require "npp.errors"
local methods = require "npp.methods"
local options = require "npp.options"
local ranks = require "npp.ranks"
local scope = require "npp.scope"

local TERMINATED = 128 + 15 -- the exit status by which shells report SIGTERM

local open_holds = 0

---@class npp.Signals
---@field private was_held boolean
---@field private closed? boolean
local Signals = { __name = "signals" }
Signals.__index = Signals

---Makes Ctrl-C and SIGTERM wait until it is closed. Hold it in a `<close>` variable.
---@return npp.Signals
function Signals.hold()
  local hold = setmetatable({ was_held = false }, Signals) -- first, as it may fail
  core.catch_termination(true)
  hold.was_held = core.hold_interrupts(true)
  if open_holds == 0 then
    ranks.signalled = nil
  end
  open_holds = open_holds + 1
  return hold
end

---Ranks that step together all get one answer, as of their latest step.
---@return boolean whether Ctrl-C or SIGTERM is waiting
function Signals:received()
  if ranks.signalled ~= nil then
    return not self.closed and ranks.signalled == true
  end
  return not self.closed and (core.signals())
end

---Raises "interrupted" if a signal is waiting.
function Signals:check()
  local is_elsewhere = self:received()
  ranks.signalled = ranks.signalled and false
  self:allow(core.check_interrupt)
  errors.check(not is_elsewhere, "interrupted")
end

---Calls `work`, which a signal ends with the error "interrupted", as it would with no hold.
---@param work function
---@param ... any
---@return any ... its results
function Signals:allow(work, ...)
  options.required("signals:allow: the work", work, "function")
  local _ <close> = scope.on_exit(function()
    core.hold_interrupts(not self.closed or self.was_held)
  end)
  core.hold_interrupts(false)
  core.check_interrupt()
  return work(...)
end

---Lets a signal take effect: Ctrl-C raises "interrupted", and SIGTERM ends the process.
function Signals:close()
  if self.closed then
    return
  end
  self.closed, open_holds = true, open_holds - 1
  core.catch_termination(false)
  if select(2, core.signals()) and open_holds == 0 then
    io.stderr:write "npplua: terminated\n"
    os.exit(TERMINATED, true)
  end
  core.hold_interrupts(self.was_held)
  core.check_interrupt()
end
Signals.__close = Signals.close

methods.guard(Signals, "signals")

return Signals
