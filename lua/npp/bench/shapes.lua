-- Checkpoints with the shapes of well-known models and random weights. Speed and memory depend on
-- the shape alone.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local files = require "npp.files"
local json = require "npp.json"
local models = require "npp.models"
local safetensors = require "npp.safetensors"
local tables = require "npp.tables"

local shapes = {}

---@param sizes integer[] vocabulary, width, MLP width, layers, heads, key heads, head size
---@param tied boolean
---@param model_type? string of a relative of Llama
---@return table
local function llama(sizes, tied, model_type)
  return {
    model_type = model_type or "llama",
    vocab_size = sizes[1],
    hidden_size = sizes[2],
    intermediate_size = sizes[3],
    num_hidden_layers = sizes[4],
    num_attention_heads = sizes[5],
    num_key_value_heads = sizes[6],
    head_dim = sizes[7],
    tie_word_embeddings = tied,
  }
end

---@param count integer of experts, of which each token has two
---@return table
local function mixtral(count)
  local config = llama({ 4096, 512, 1024, 4, 8, 2, 64 }, false, "mixtral")
  config.num_local_experts = count
  return config
end

---@type table<string, table>
shapes.CONFIGS = {
  ["smollm2-135m"] = llama({ 49152, 576, 1536, 30, 9, 3, 64 }, true),
  ["experts-4"] = mixtral(4),
  ["experts-32"] = mixtral(32),
  ["qwen2.5-0.5b"] = llama({ 151936, 896, 4864, 24, 14, 2, 64 }, true, "qwen2"),
  ["qwen3-0.6b"] = llama({ 151936, 1024, 3072, 28, 16, 8, 128 }, true, "qwen3"),
  ["qwen3-8b"] = llama({ 151936, 4096, 12288, 36, 32, 8, 128 }, false, "qwen3"),
  ["llama-1b"] = llama({ 128256, 2048, 8192, 16, 32, 8, 64 }, true),
  ["llama-7b"] = llama({ 32000, 4096, 11008, 32, 32, 32, 128 }, false),
  ["llama-8b"] = llama({ 128256, 4096, 14336, 32, 32, 8, 128 }, false),
  ["opt-350m"] = {
    model_type = "opt",
    vocab_size = 50272,
    hidden_size = 1024,
    ffn_dim = 4096,
    num_hidden_layers = 24,
    num_attention_heads = 16,
    word_embed_proj_dim = 512,
    do_layer_norm_before = false,
  },
}

-- Matrices repeat this many random numbers: a prime, so that their rows still differ.
local PERIOD = 1000003
local BF16_ONE = "\128\63"

---@param path string
---@param config table
local function write_weights(path, config)
  local wide <close> =
    Tensor.from_bytes(core.random(PERIOD, 1, true, 0.02), "cpu:0", "f32", { PERIOD })
  local narrow <close> = wide:cast "bf16"
  local noise, tensors = narrow:bytes(), {}
  for _, unit in ipairs(models.build(config).units) do
    for _, parameter in ipairs(unit.parameters) do
      local size = core.size_of("bf16", parameter.shape)
      local pattern = #parameter.shape == 2 and noise
        or parameter.name:find "weight$" and BF16_ONE
        or "\0\0"
      local function bytes()
        return pattern:rep(size // #pattern) .. pattern:sub(1, size % #pattern)
      end
      local shape, layers = parameter:stored_shape "bf16", parameter.layers
      shape = layers and { layers, shape[1] // layers, shape[2] } or shape
      local stored = { dtype = "bf16", shape = shape, bytes = bytes }
      tensors[parameter.name] = not parameter.tied and stored or nil
    end
  end
  safetensors.write(path, tensors)
end

---@param folder string
---@param config table
function shapes.write(folder, config)
  files.make_directories(folder)
  write_weights(folder .. "/model.safetensors", config)
  json.write(folder .. "/config.json", config)
end

---Writes a shape's checkpoint, unless it is there already.
---@param name string of a shape; that of a folder or of a model on the Hub is given back
---@param parent string a folder
---@param divisor? integer of its vocabulary
---@return string model for npp.load
function shapes.resolve(name, parent, divisor)
  if not shapes.CONFIGS[name] or core.file_kind(name) then
    return name
  end
  local folder, config = parent .. "/" .. name, shapes.CONFIGS[name]
  if divisor then
    config = tables.merge(config, { vocab_size = config.vocab_size // divisor })
    folder = ("%s-%d-words"):format(folder, config.vocab_size)
  end
  if not core.file_kind(folder .. "/config.json") then
    io.stderr:write("writing random weights to ", folder, "\n")
    shapes.write(folder, config)
  end
  return folder
end

return shapes
