-- Folders that hold only a config.json, with the sizes of well-known models.
local json = require "npp.json"
local shell = require "support.shell"

local configs = {}

local function llama(vocabulary, width, inner, layers, heads, kv_heads)
  return {
    model_type = "llama",
    dtype = "bfloat16",
    vocab_size = vocabulary,
    hidden_size = width,
    intermediate_size = inner,
    num_hidden_layers = layers,
    num_attention_heads = heads,
    num_key_value_heads = kv_heads,
  }
end

local CONFIGS = {
  ["llama-70b"] = llama(128256, 8192, 28672, 80, 64, 8),
  ["llama-7b"] = llama(32000, 4096, 11008, 32, 32, 32),
  ["twelve-layers"] = llama(32000, 2048, 8192, 12, 16, 16),
  ["huge-vocabulary"] = llama(262144, 1024, 4096, 12, 16, 16),
  ["gpt-j-6b"] = { model_type = "gptj" }, -- transformers' defaults are its sizes
}

function configs.folder(name)
  local folder = shell.scratch()
  json.write(folder .. "/config.json", CONFIGS[name])
  return folder
end

-- A model that can only be planned, with an adapter.
function configs.model(name, settings, lora)
  settings.weights, settings.tokenizer = false, false
  return require("npp").load(configs.folder(name), settings):add_lora(lora or { r = 16 })
end

return configs
