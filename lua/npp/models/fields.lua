-- The kinds of field that families read from config.json.
local errors = require "npp.errors"
local json = require "npp.json"
local options = require "npp.options"

local fields = { activation = require("npp.nn.activations").field }

---@param default? integer
---@return npp.Option
function fields.size(default)
  return { "integer", default = default, min = 1, max = 1 << 30 }
end

---@param default? integer
---@return npp.Option
function fields.layers(default)
  return { "integer", default = default, min = 1, max = 1024 }
end

---@param default? integer
---@return npp.Option
function fields.head_size(default)
  return { "integer", default = default, min = 2, max = 256 }
end

---A field that is nil if config.json has null for it, and has its default only if it is absent.
---@param option npp.Option
---@return npp.Option
function fields.or_none(option)
  option.nullable = true
  return option
end

---@param default number
---@return npp.Option
function fields.probability(default)
  return { "number", default = default, min = 0, below = 1 }
end

---@param default number
---@return npp.Option
function fields.epsilon(default)
  return { "number", default = default, min = 0 }
end

---@param default boolean
---@return npp.Option
function fields.flag(default)
  return { "boolean", default = default }
end

---@param config table
---@param whole string a field
---@param parts string the field that must divide it
---@return integer
function fields.quotient(config, whole, parts)
  if config[whole] % config[parts] ~= 0 then
    errors.raise("'%s' (%d) must divide '%s' (%d)", parts, config[parts], whole, config[whole])
  end
  return config[whole] // config[parts]
end

---transformers accepts some fields under other names too, which win.
---@param config table
---@param aliases table<string, string> the field that each stands for
function fields.follow_aliases(config, aliases)
  for alias, name in pairs(aliases) do
    config[name] = config[alias] or config[name]
  end
end

-- Those of GPT-2 and its kin.
local GPT_ALIASES = {
  hidden_size = "n_embd",
  max_position_embeddings = "n_positions",
  num_attention_heads = "n_head",
  num_hidden_layers = "n_layer",
}

---Declares the aliases too. Each is checked as the field it stands for, and has no default.
---@param declared table<string, npp.Option>
---@return table<string, npp.Option> declared
function fields.with_gpt_aliases(declared)
  for alias, name in pairs(GPT_ALIASES) do
    declared[alias] = name == "n_layer" and fields.layers() or fields.size()
  end
  return declared
end

---@param config table
function fields.follow_gpt_aliases(config)
  fields.follow_aliases(config, GPT_ALIASES)
end

---Checks a config's fields, and writes the defaults into it.
---@param config table
---@param declared table<string, npp.Option>
---@param written table the same with its nulls, as the file has it
function fields.read(config, declared, written)
  for _, name in ipairs(errors.names(declared)) do
    if not (declared[name].nullable and written[name] == json.null) then
      config[name] = options.value(("'%s'"):format(name), config[name], declared[name])
    end
  end
end

return fields
