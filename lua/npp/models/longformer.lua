-- Longformer: RoBERTa in which a token sees a window and the row's global tokens. Those see the
-- whole row, through projections of their own.
local encoder = require "npp.nn.encoder"
local errors = require "npp.errors"
local fields = require "npp.models.fields"
local options = require "npp.options"
local streams = require "npp.nn.streams"
local tables = require "npp.tables"

local SAMPLE_GLOBALS = 64 -- the length of a question or a choice, in a plan made without data

---@param config table
---@param layer integer from 1
---@return integer how far a token sees to either side
local function reach_of(config, layer)
  local window = config.attention_window
  if type(window) == "table" then
    errors.check(#window == config.num_hidden_layers, "'attention_window' needs a size a layer")
    window = window[layer]
  end
  window = options.value("'attention_window'", window, fields.size())
  errors.check(window % 2 == 0, "'attention_window' must be even")
  return window // 2
end

---Where a row has no `global_attention_mask`: a classifier's first token, a question, or a choice.
---@return integer first
---@return integer last
local function default_globals(config, task, row, label)
  if task ~= "question_answering" and task ~= "multiple_choice" then
    return 1, task == "sequence_classification" and 1 or 0
  end
  for token, id in ipairs(row.input_ids) do
    if id == config.sep_token_id and task == "question_answering" then
      return 1, token - 1
    elseif id == config.sep_token_id then
      return token + 2, #row.input_ids
    end
  end
  local text = "%s has no separator (id %d) to tell its global tokens by, nor a %s"
  errors.check(row.is_sample, text:format(label, config.sep_token_id, "'global_attention_mask'"))
  return 1, SAMPLE_GLOBALS
end

local IS_GLOBAL = { [0] = 0, [1] = 1, [false] = 0, [true] = 1 }

---Gives the row a mask of 0s and 1s, and `globals`: the tokens that have a 1.
local function read_row(config, task, row, label)
  local given, mask, globals, first, last = row.global_attention_mask, {}, {}, 1, 0
  if given == nil then
    first, last = default_globals(config, task, row, label)
  elseif type(given) ~= "table" or #given ~= #row.input_ids then
    errors.raise("%s: 'global_attention_mask' must have an item for each of the 'input_ids'", label)
  end
  for token = 1, #row.input_ids do
    mask[token] = not given and IS_GLOBAL[token >= first and token <= last]
      or given and IS_GLOBAL[given[token]]
      or errors.raise("%s: item %d of 'global_attention_mask' is not 0 or 1", label, token)
    globals[#globals + 1] = mask[token] == 1 and token or nil
  end
  return tables.merge(row, { global_attention_mask = mask, globals = globals })
end

local function list_globals(part, starts, list)
  for _, token in ipairs(part.row.globals) do
    list[#list + 1] = starts.tokens + token - 1
  end
end

local function is_local(part, token)
  return 1 - part.row.global_attention_mask[token]
end

---@return npp.SelfAttention
local function attention(config, unit, reach)
  local query, key, value = encoder.projections(config, unit, "%s")
  local global_query, global_key, global_value = encoder.projections(config, unit, "%s_global")
  local settings = encoder.attention_settings(config)
  local to_window = unit:attention("attention.self", tables.merge(settings, { window = reach + 1 }))
  local to_globals = unit:attention("attention.self.to_globals", settings)
  local from_globals = unit:attention("attention.self.from_globals", settings)
  return function(x, _, pass)
    local q, k, v = query(x), key(x), value(x)
    if not streams.has(pass, "globals") then
      return (to_window(q, k, v))
    end
    local globals = streams.input(pass, "global tokens", { "globals" }, list_globals)
    local hidden = pass:ids "global_attention_mask"
    local near, near_lse = to_window(q, k, v, { hidden = hidden, with_lse = true })
    local far, far_lse = to_globals(q, k:gather(globals), v:gather(globals), { with_lse = true })
    local keeps = pass:each("local tokens", "tokens", is_local, "f32"):reshape { "tokens", 1 }
    local context = streams.weighed(streams.join(near, near_lse, far, far_lse), keeps)
    local whole = from_globals(global_query(x:gather(globals)), global_key(x), global_value(x))
    return streams.add_at(context, whole, globals)
  end
end

---@type npp.Family
return {
  prefix = "longformer",
  tasks = encoder.TASKS,
  lora_targets = { "query", "value", "query_global", "value_global" },
  config = encoder.fields {
    attention_window = { "integer|table", default = 512 },
    sep_token_id = { "integer", default = 2, min = 0 },
  },
  build = function(config, net)
    errors.check(not config.is_decoder, "'is_decoder' is not supported")
    function net.read_row(row, label)
      return read_row(config, net.task.name, row, label)
    end
    net.streams.globals = streams.derived(function(part)
      return #part.row.globals
    end)
    encoder.embeddings(config, net, "longformer", { after_padding = true })
    for layer = 1, config.num_hidden_layers do
      encoder.block(config, net:unit("longformer.encoder.layer." .. layer - 1), {
        attention = function(_, unit)
          return attention(config, unit, reach_of(config, layer))
        end,
      })
    end
    local rates = { classifier_dropout = config.hidden_dropout_prob } -- it has none of its own
    encoder.heads(tables.merge(config, rates), net, "longformer", "roberta")
  end,
}
