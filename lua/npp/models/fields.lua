-- The kinds of field that families read from config.json.
local errors = require "npp.errors"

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

local GPT_ALIASES = {
  hidden_size = "n_embd",
  max_position_embeddings = "n_positions",
  num_attention_heads = "n_head",
  num_hidden_layers = "n_layer",
}

---transformers accepts the sizes of GPT-2 and its kin under other names too, which win.
---@param config table
function fields.follow_gpt_aliases(config)
  for alias, name in pairs(GPT_ALIASES) do
    config[name] = config[alias] or config[name]
  end
end

return fields
