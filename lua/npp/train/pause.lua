-- At a terminal's REPL, Ctrl-C pauses a training run between two steps, and opens a prompt there.
-- Anywhere else all of this does nothing.
local Snapshots = require "npp.train.snapshots"
local callbacks = require "npp.train.callbacks"
local core = require "npp.core"
local errors = require "npp.errors"
local methods = require "npp.methods"
local options = require "npp.options"
local scope = require "npp.scope"
local screen = require "npp.screen"

local SNAPSHOTS_IN_A_RUN = 10

---@class npp.Pause
---@field terminal? table on the class: the module npp.terminal, which the REPL puts here
---@field converse function on the class: the REPL's loop, likewise
---@field loop npp.Loop
---@field snapshots npp.Snapshots
---@field view npp.PausedRun
---@field is_paused? boolean
---@field due? integer the step after which it pauses with no Ctrl-C
---@field pipeline_state? table what the next step starts from, whatever is run at the prompt
---@field rate? number the optimizer's, which only the schedule sets
---@field private adapter? string the active one, when the pause began
---@field private has_begun? boolean
---@field private catcher? table
local Pause = {}
Pause.__index = Pause

local open = {} ---@type npp.Pause[] of the runs under way; a sweep has several
local catchers = 0 -- runs and sweeps under way, since the innermost prompt was opened

---A training run that Ctrl-C has paused. At its prompt, `continue` goes on, `continue(n)` goes on
---for n steps, and `stop` or Ctrl-D saves a checkpoint and ends the run. In a sweep `runs` lists
---the trials under way, and `continue(runs[i])` goes on until that one is between steps.
---@class npp.PausedRun
---@field model npp.Model to inspect, evaluate and generate with
---@field optimizer npp.AdamW its options other than the rate may be set
---@field pipeline npp.Pipeline printing it shows the last step
---@field step integer steps that are done
---@field max_steps integer
---@field epoch number
---@field loss? number of the latest step
---@field learning_rate number may be set; it is the peak, which the schedule scales
---@field should_evaluate boolean set it to evaluate on continuing
---@field should_save boolean set it to save a checkpoint on continuing
---@field should_training_stop boolean set it to finish here, and write the result
---@field state table the callbacks' own
---@field best_metric? number
---@field best_checkpoint? string
---@field output_dir string
---@field snapshots integer[] the steps that `go_back` can return to
---@field package pause npp.Pause
---@field package shared table the view that callbacks have
local PausedRun = { __name = "run" }

---@param name any
---@return any
function PausedRun:__index(name)
  if name == "snapshots" then
    return self.pause.snapshots:steps()
  elseif name == "loss" then
    return self.pause.loop.loss
  elseif name == "model" and self.pause.loop.run.settings.sharing then
    self:paused() -- the trials have one model, which has the adapter of the one that is paused
  end
  return PausedRun[name] or self.shared[name]
end

---@param name any
---@param value any
function PausedRun:__newindex(name, value)
  self.shared[name] = value
end

---@return string
function PausedRun:__tostring()
  local loss = self.loss and (", loss %.4f"):format(self.loss) or ""
  local text = "%s: step %d of %d%s, learning_rate %g"
  return text:format(self.output_dir, self.step, self.max_steps, loss, self.learning_rate)
end

---@package
---@return npp.Pause
function PausedRun:paused()
  local text = "this run is not the one that is paused; in a sweep, continue(runs[i]) pauses it"
  errors.check(self.pause.is_paused, text)
  return self.pause
end

---Keeps the run as it is now in the host's memory, for `go_back`. Others are taken unasked, at the
---start, at each tenth of the run and at each pause, for as long as they are small.
---@return integer step
function PausedRun:snapshot()
  self:paused().snapshots:take()
  return self.step
end

---Returns to a snapshot: the weights, the optimizer, the rate and its schedule, the place in the
---data and the step. Later snapshots stay until the pause ends; then they go, the logs are cut
---back, and later checkpoints are set aside.
---@param step? integer one of `run.snapshots`; default: the latest before the present step
---@return npp.PausedRun run
function PausedRun:go_back(step)
  local pause = self:paused()
  pause.snapshots:go_back(options.value("run:go_back: the step", step, { "integer" }))
  pause:note_state()
  return self
end

methods.guard(PausedRun, "run")

---Makes Ctrl-C ask for a pause until the result is closed: in a sweep, between its trials too.
---@return table? guard
function Pause.expect()
  local terminal = Pause.terminal
  if not terminal then
    return nil
  elseif catchers == 0 then
    terminal.catch_pauses(true)
  end
  catchers = catchers + 1
  return scope.on_exit(function()
    catchers = catchers - 1
    if catchers == 0 then
      terminal.catch_pauses(false)
    end
  end)
end

---Hold it in a `<close>` variable for as long as the loop runs.
---@param loop npp.Loop
---@return npp.Pause
function Pause.new(loop)
  local self = setmetatable({ loop = loop }, Pause)
  if Pause.terminal then
    self.snapshots = Snapshots.new(loop)
    self.view = setmetatable({ pause = self, shared = callbacks.view(loop.run) }, PausedRun)
    self.catcher = Pause.expect()
    table.insert(open, self)
  end
  return self
end

---From now on Ctrl-C does as in a script. Closing twice is harmless.
function Pause:close()
  for i = #open, 1, -1 do
    if open[i] == self then
      local _ <close> = self.catcher
      table.remove(open, i)
      self.snapshots = Snapshots.new(self.loop) -- the user may still hold the view
    end
  end
end
Pause.__close = Pause.close

---@package
function Pause:note_state()
  self.pipeline_state, self.rate =
    self.loop.run.pipeline:state(), self.loop.run.optimizer.learning_rate
end

---@private
---@param target any what `continue` was given
function Pause:prepare_to_continue(target)
  local optimizer, model = self.loop.run.optimizer, self.loop.run.settings.model
  if self.adapter and (model.active_adapter ~= self.adapter or model.adapters_disabled) then
    local text = "the run trains the adapter '%s'; make it active and enabled, and continue"
    errors.raise(text, self.adapter)
  elseif optimizer.learning_rate ~= self.rate then
    optimizer.learning_rate = self.rate
    errors.raise "the schedule sets the optimizer's rate; set run.learning_rate, and continue"
  elseif getmetatable(target) == PausedRun then
    target.pause.due = target.step + (target == self.view and 1 or 0)
  elseif target ~= nil then
    local count = options.value("continue: the steps", target, { "integer", min = 1 })
    self.due = self.view.step + count
  end
end

---@private
---@return boolean whether the user wants to go on
function Pause:prompt()
  local outcome, runs = nil, {}
  ---Ends the pause, and lets the run go on.
  ---@param target? integer|npp.PausedRun pauses again after so many steps, or in that trial
  local function continue(target)
    self:prepare_to_continue(target)
    outcome = "continue"
  end
  ---Ends the run, with a checkpoint from which it can be resumed.
  local function stop()
    outcome = "stop"
  end
  for i, pause in ipairs(open) do
    runs[i], pause.due = pause.view, nil
  end
  local names = { run = self.view, runs = runs, continue = continue, stop = stop }
  local environment = setmetatable(names, { __index = _G, __newindex = _G })
  local was_held, outer_catchers = core.hold_interrupts(false), catchers
  local _ <close> = scope.on_exit(function()
    self.is_paused, catchers = false, outer_catchers
    core.hold_interrupts(was_held)
    Pause.terminal.catch_pauses(true)
  end)
  self.is_paused, catchers = true, 0
  Pause.terminal.catch_pauses(false)
  print(("paused %s\nType continue or stop; help(run) says what else there is."):format(self.view))
  Pause.converse(environment, "paused", { [continue] = true, [stop] = true }, function()
    return outcome or select(2, core.signals())
  end)
  return outcome == "continue"
end

---Call it between steps. Raises "interrupted" if the user stops the run.
---@return boolean has_paused the run may then be at another step, and have other things due
function Pause:offer()
  if not self.view then
    return false
  end
  local loop, run = self.loop, self.loop.run
  local is_asked = Pause.terminal.wants_pause() or run.state.step >= (self.due or math.huge)
  local pauses = is_asked and not loop.signals:received()
  local period = (run.settings.steps - 1) // SNAPSHOTS_IN_A_RUN + 1
  if pauses or not self.has_begun or run.state.step % period == 0 and not run:is_over() then
    self.snapshots:take_if_cheap(#open)
  end
  self.has_begun = true
  if not pauses then
    return false
  end
  loop.progress:close()
  if run.settings.sharing then -- the other trials finish the steps that they have in flight
    run.settings.sharing:make_way()
    io.stderr:write(screen.width(2) and "\r\27[K" or "") -- the sweep's own bar
  end
  self:note_state()
  local model = run.settings.model
  self.adapter = not model.adapters_disabled and model.active_adapter or nil
  local goes_on = self:prompt()
  run.optimizer:zero_grad()
  run.pipeline:restore(self.pipeline_state)
  self.snapshots:settle()
  loop.progress:restart(run.state.step)
  return errors.check(goes_on, "interrupted")
end

return Pause
