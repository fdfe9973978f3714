-- The files of an export that are not weights: the two configs and the tokenizer.
local bitsandbytes = require "npp.checkpoint.bitsandbytes"
local files = require "npp.files"
local json = require "npp.json"
local stored_tensors = require "npp.checkpoint.stored"
local tasks = require "npp.tasks"
local tokenizer_config = require "npp.tokenizer.config"

local configs = {}

---The files that transformers reads a tokenizer from.
configs.TOKENIZER_FILES = {
  "added_tokens.json",
  "additional_chat_templates",
  "chat_template.jinja",
  "chat_template.json",
  "emoji.json",
  "entity_vocab.json",
  "ice_text.model",
  "merges.txt",
  "sentencepiece.bpe.model",
  "special_tokens_map.json",
  "spiece.model",
  "tokenization_chatglm.py",
  "tokenizer.json",
  "tokenizer.model",
  "tokenizer_config.json",
  "vocab.json",
  "vocab.txt",
}

---A config as its file has it. The table that scripts see differs: it has defaults, and no nulls.
---@class npp.Original
---@field text string of the file
---@field loaded table<string, string> each field of that table as JSON, before any script saw it

---@param source npp.Source
---@param file string
---@param config table
---@return npp.Original
function configs.remember(source, file, config)
  local path, loaded = source:find(file), {}
  for name, value in pairs(config) do
    loaded[name] = json.encode(value)
  end
  return { text = path and files.read(path) or "{}", loaded = loaded }
end

---@param source npp.Source
---@param family npp.Family
---@return table<string, string> contents by name
function configs.remember_code(source, family)
  local contents = {}
  for _, name in ipairs(family.code or {}) do
    local path = source:find(name)
    contents[name] = path and files.read(path)
  end
  return contents
end

---@param original npp.Original
---@param config table
---@return table fields of the file, but for those that have been changed since it was read
local function updated(original, config)
  local fields = json.decode(original.text, "", { keep_nulls = true, keep_order = true })
  for name in pairs(original.loaded) do
    if config[name] == nil then
      fields[name] = json.null
    end
  end
  for name, value in pairs(config) do
    if json.encode(value) ~= original.loaded[name] then
      fields[name] = value
    end
  end
  return fields
end

---@param model npp.Model
---@param folder string
---@param facts { dtype: string, tied: boolean, quantization?: npp.Quantization }
function configs.write(model, folder, facts)
  local config = updated(model.originals.config, model.config)
  config.dtype = stored_tensors.torch_name(facts.dtype)
  config.torch_dtype = config.dtype -- its name before transformers 4.56
  local net = model.net
  config.vocab_size = net.embedding and net:vocabulary() or config.vocab_size
  config.padded_vocab_size = model.config.padded_vocab_size and config.vocab_size -- ChatGLM's name
  if net.output_embedding then
    config.tie_word_embeddings = facts.tied
  end
  if net.head_scale and not facts.tied then
    config.scale_decoder_outputs = false
  end
  if not tasks.is_saved(model.config, net.task) then
    config.architectures = { tasks.class(model) }
  end
  if net.task.has_labels or net.task.outputs then
    for _, name in ipairs { "id2label", "label2id", "problem_type" } do
      config[name] = net.task.has_labels and model.config[name] or nil
    end
    config.num_labels = nil -- transformers counts the names
  end
  for name, value in pairs(net.settled) do
    config[name] = value
  end
  local text = config[net.text_section or "text_config"]
  if type(text) == "table" then
    text.vocab_size, text.tie_word_embeddings = config.vocab_size, config.tie_word_embeddings
    if net.head_scale and not facts.tied then
      text.scale_decoder_outputs = false
    end
  end
  config.quantization_config = facts.quantization and bitsandbytes.write_config(facts.quantization)
  json.write(folder .. "/config.json", config)
  for name, content in pairs(model.originals.code) do
    files.write(folder .. "/" .. name, content)
  end

  local generation = updated(model.originals.generation_config, model.generation_config)
  if next(generation) then
    json.write(folder .. "/generation_config.json", generation)
  end
end

---@param model npp.Model
---@param folder string
---@return boolean whether there was one to write
function configs.write_tokenizer(model, folder)
  if model.tokenizer then
    model.tokenizer:save(folder)
    return true
  end
  local source, copied = model.unread_tokenizer, false
  if not source then
    return false
  end
  local names = { table.unpack(configs.TOKENIZER_FILES) }
  for template, name in pairs(tokenizer_config.template_files(source.name)) do
    names[#names + 1] = template ~= "default" and name or nil
  end
  for _, name in ipairs(names) do
    local path = source:find(name)
    if path then
      files.make_directories((folder .. "/" .. name):match "^(.*)/")
      files.copy(path, folder .. "/" .. name)
      copied = true
    end
  end
  return copied
end

return configs
