-- Tasks: what a row means to a model with a certain head, and the loss that it is trained on.
local errors = require "npp.errors"

---@class npp.Task
---@field name string
---@field parts fun(row: npp.Row, model: npp.Model, label: string): npp.Part[] checks a row, and
---  gives what runs of it; `label` is what to call a row that does not know its place
---@field sample fun(net: npp.Net, length: integer): npp.Row one that needs the most for its length
---@field loss npp.Loss

local tasks = {}

-- Each is a file here. The patterns are those of transformers' classes.
local CLASSES = {
  causal_lm = { "ForCausalLM$", "LMHeadModel$", "^Gemma3ForConditionalGeneration$" },
}

---@type string[]
tasks.NAMES = errors.names(CLASSES)

---@param name string
---@return npp.Task
function tasks.named(name)
  return (require("npp.tasks." .. name))
end

---@param class string
---@param among string[]
---@return string?
local function of_class(class, among)
  for _, name in ipairs(among) do
    for _, pattern in ipairs(CLASSES[name]) do
      if class:find(pattern) then
        return name
      end
    end
  end
end

---The task that was asked for, or else the one that the checkpoint was saved with. A checkpoint
---with no head has the family's first.
---@param config table
---@param offered string[] by the family
---@param wanted? string
---@return npp.Task
function tasks.choose(config, offered, wanted)
  local class = type(config.architectures) == "table" and tostring(config.architectures[1]) or ""
  local has_head = class:find "For" or class:find "Heads?Model$"
  local name = wanted or of_class(class, offered) or not has_head and offered[1]
  for _, known in ipairs(offered) do
    if known == name then
      return tasks.named(known)
    end
  end
  return errors.raise(
    "%s, and '%s' models have only the tasks %s",
    wanted and ('the task is "%s"'):format(wanted) or "'architectures' names " .. class,
    config.model_type,
    table.concat(offered, ", ")
  )
end

return tasks
