-- The families, by `model_type`, and how one reads its config.json.
local Net = require "npp.nn.net"
local errors = require "npp.errors"
local options = require "npp.options"
local tasks = require "npp.tasks"

---@class npp.Family
---@field prefix string the module that holds all but the head
---@field tasks? string[] that `build` makes heads for, by `net.task`; default: only "causal_lm"
---@field lora_targets string[] PEFT's default
---@field config table<string, npp.Option> the fields that it reads, with transformers' defaults
---@field build fun(config: table, net: npp.Net)

local models = {}

local FAMILIES = { "gpt2", "gptj", "llama", "opt" }

---@param config table
---@return npp.Family
local function find_family(config)
  local kind = { "string", required = true }
  local name = options.value("'model_type'", config.model_type, kind)
  for _, known in ipairs(FAMILIES) do
    if name == known then
      return (require("npp.models." .. name))
    end
  end
  error(
    ("unknown model_type '%s'; the known ones are %s"):format(name, table.concat(FAMILIES, ", ")),
    0
  )
end

---Builds the net that a config describes. Defaults are written into `config`.
---@param config table
---@param task? string default: the one that it names
---@return npp.Net
---@return npp.Family
function models.build(config, task)
  local family = find_family(config)
  if config.is_causal == false then
    errors.raise "'is_causal' = false is not supported"
  end
  for _, name in ipairs(errors.names(family.config)) do
    config[name] = options.value(("'%s'"):format(name), config[name], family.config[name])
  end
  local net = Net.new(tasks.choose(config, family.tasks or { "causal_lm" }, task))
  family.build(config, net)
  return net, family
end

return models
