-- What the ranks say to each other around a run, or around copies between their tensors.
local core = require "npp.core"
local devices = require "npp.devices"
local ranks = require "npp.ranks"

local runs = {}

local PURPOSE = "a run on the devices of several ranks"
local SUBJECTS = { "the plan", "the schedule", "the data" }

---Makes sure that the ranks in each job have the same program, actions and inputs for it.
---@param prepared (table|false)[] the jobs, as core.run takes them
function runs.meet(prepared)
  local own = {}
  for j, job in ipairs(prepared) do
    own[j] = job and { (job[1]:outline()), ranks.digest(job[2])[1], ranks.digest(job[3])[1] }
  end
  local all = ranks.meet(("%s (%d at once)"):format(PURPOSE, #prepared), own)
  for j in ipairs(prepared) do
    local first
    for i, theirs in ipairs(all) do
      first = first or theirs[j] and i
      for k, subject in ipairs(theirs[j] and SUBJECTS or {}) do
        if theirs[j][k] ~= all[first][j][k] then
          local text = "the ranks disagree on %s (ranks %d and %d): they must make the same calls, "
            .. "with the same model, map, options and rows"
          ranks.raise(text:format(subject, first - 1, i - 1))
        end
      end
    end
  end
end

---@param job npp.ProgramJob
---@param result npp.JobResult
---@return npp.JobResult what this rank's devices have made of it; its lists have gaps
local function own_part(job, result)
  local sources = select(3, job.program.handle:outline())
  for _, outputs in ipairs(result.outputs) do
    for i, device in ipairs(sources) do
      outputs[i] = not devices.is_remote(device) and outputs[i] or nil
    end
  end
  for i = 1, #result.timeline do
    local action = result.timeline[i]
    action.device = devices.shared(action.device)
    result.timeline[i] = not devices.is_remote(action.device) and action or nil
  end
  return result
end

---@param whole table
---@param part table
local function merge(whole, part)
  for key, value in pairs(part) do
    if type(whole[key]) == "table" then
      merge(whole[key], value)
    else
      whole[key] = value
    end
  end
end

---Gives every rank all the results of a run, or the error that stopped it.
---@param jobs (npp.ProgramJob|false)[]
---@param results table<integer, npp.JobResult>?
---@return table<integer, npp.JobResult>
function runs.pool(jobs, results)
  local own, whole = {}, {}
  for j, result in pairs(results or {}) do
    own[j] = own_part(jobs[j] --[[@as npp.ProgramJob]], result)
  end
  for _, part in ipairs(ranks.meet("the end of a run", own)) do
    merge(whole, part)
  end
  return whole
end

---Copies tensors from rank to rank.
---@param copies npp.Tensor[][] each { target, source }; a device with no "@" is this rank's
function runs.copy(copies)
  local purpose = "copying tensors between ranks"
  ranks.together(purpose, function()
    local handles, outline = {}, {}
    for _, copy in ipairs(copies) do
      for _, tensor in ipairs(copy) do
        handles[#handles + 1] = tensor:storage()
        outline[#outline + 1] = ("%s %d"):format(devices.shared(tensor.device), tensor:size())
      end
    end
    core.copy_tensors(handles, function()
      ranks.agree(purpose, { ["the plan"] = ranks.digest(table.concat(outline, " ")) })
    end)
  end)
end

return runs
