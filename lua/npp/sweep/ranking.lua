-- How trials compare, and which of them successive halving lets go on.
local ranking = {}

-- Whatever its score, a trial that has finished comes before one that was cut short.
local CLASSES = { done = 1, paused = 2, stopped = 2, waiting = 3, diverged = 4, failed = 5 }

---@param state npp.SweepState
---@param a npp.TrialRecord
---@param b npp.TrialRecord
---@return boolean
local function is_better(state, a, b)
  if a.score == b.score then
    return a.number < b.number
  end
  return a.score > b.score == state.greater_is_better
end

---@param state npp.SweepState
---@return npp.TrialRecord[] trials the best first
function ranking.of(state)
  local trials = table.move(state.trials, 1, #state.trials, 1, {})
  table.sort(trials, function(a, b)
    if CLASSES[a.status] ~= CLASSES[b.status] then
      return CLASSES[a.status] < CLASSES[b.status]
    elseif CLASSES[a.status] == CLASSES.stopped and a.round ~= b.round then
      return a.round > b.round
    end
    return is_better(state, a, b)
  end)
  return trials
end

---If all that went on have come to nothing, the best that was stopped goes on to its end,
---unless one that ended early has a better score.
---@param state npp.SweepState
---@return boolean has_changed
local function recall(state)
  local firsts = {}
  for _, trial in ipairs(ranking.of(state)) do
    firsts[trial.status] = firsts[trial.status] or trial
  end
  local best, done = firsts.stopped, firsts.done
  if not best or done and is_better(state, done, best) then
    return false
  end
  state.round = state.round + 1
  best.status, best.round, best.score, best.limit = "waiting", state.round, nil, nil
  return true
end

---Ends a round in which no trial is left to run: the best go on for `factor` times as many steps in
---all, or the very best to its end, and the others stop.
---@param state npp.SweepState
---@param factor integer
---@return boolean has_changed false if the sweep is over
function ranking.halve(state, factor)
  local scored, entrants, has_paused = {}, 0, false
  for _, trial in ipairs(state.trials) do
    if trial.round == state.round then
      scored[#scored + 1], entrants = trial.score and trial or nil, entrants + 1
      has_paused = has_paused or trial.status == "paused"
    end
  end
  if not has_paused then
    return #scored == 0 and recall(state)
  end
  table.sort(scored, function(a, b)
    return is_better(state, a, b)
  end)
  local kept = math.max(entrants // factor, 1)
  state.round = state.round + 1
  for place, trial in ipairs(scored) do
    if trial.status == "paused" and place <= kept then
      trial.status, trial.round, trial.score = "waiting", state.round, nil
      trial.limit = kept > 1 and trial.limit * factor or nil
    elseif trial.status == "paused" then
      trial.status = "stopped"
    end
  end
  return true
end

return ranking
