-- A right call of each public function, for tests/spec/misuse_spec.lua to spoil. An entry lists the
-- arguments, less a method's object. "$name" stands for that one of `calls.MADE`.
local npp = require "npp"
local preferences = require "support.preferences"
local shell = require "support.shell"
local tables = require "npp.tables"
local tiny = require "support.tiny"

local calls = {}

local function nothing() end

local ROWS, IDS = tiny.rows(2, 4), { 3, 4, 5 }
local SHAPE = { devices = { "cpu:0" }, micro_batches = 1, backward = true }
local TEXTS = tiny.file("rows.jsonl", '{"text": "two", "label": "even"}\n')
local OBJECT = tiny.file("object.json", "{}")
local scratch, count = shell.scratch(), 0

local function loaded(model)
  model:load_weights()
  return model
end

local function fixture(name)
  return loaded((npp.load("tests/fixtures/families/" .. name, { dtype = "f32" })))
end

-- Each is made when it is first needed, and may ask `made` for the others.
calls.MADE = {
  bare = function()
    return loaded(tiny.load "gpt2")
  end,
  model = function()
    return loaded(tiny.adapted "gpt2")
  end,
  critic = function(made)
    return made.model:add_value_head()
  end,
  classifier = function()
    local settings = { task = "sequence_classification", num_labels = 1 }
    return loaded(tiny.adapted("llama", settings))
  end,
  clip = function()
    return fixture "clip"
  end,
  tokenizer = function()
    local source = require("npp.source").open "tests/fixtures/tokenizers/gpt2"
    local tokenizer = require("npp.tokenizer").load(source)
    tokenizer.chat_template = "{{ messages[0].content }}"
    return tokenizer
  end,
  translator = function()
    local source = require("npp.source").open "tests/fixtures/tokenizer_classes/mbart"
    return require("npp.tokenizer").load(source)
  end,
  data = function()
    return npp.data.from(ROWS)
  end,
  pairs = function(made)
    return preferences.pairs(made.model)
  end,
  ranked = function(made)
    return preferences.pairs(made.classifier)
  end,
  prompts = function()
    return preferences.prompts { 1, 2 }
  end,
  tensor = function()
    return npp.tensor { { 1, 2 }, { 3, 4 } }
  end,
  other = function()
    return npp.tensor { { 4, 3 }, { 2, 1 } }
  end,
  index = function()
    return npp.tensor({ 0 }, { dtype = "i32" })
  end,
  sum = function(made)
    return made.tensor:requires_grad():sum()
  end,
  pipeline = function(made)
    return npp.pipeline(made.model)
  end,
  stepped = function(made)
    made.pipeline:step(ROWS)
    return made.pipeline
  end,
  state = function(made)
    return made.pipeline:state()
  end,
  optimizer = function(made)
    local optimizer = npp.optim.adamw(made.model:trainable())
    optimizer:allocate()
    return optimizer
  end,
  weight = function(made)
    return made.model:trainable()[1].tensor
  end,
  map = function(made)
    return made.model.device_map
  end,
  plan = function(made)
    return made.model:plan { max_length = 4, batch_size = 1 }
  end,
  hook = function(made)
    return made.model:hook("lm_head", nothing)
  end,
  signals = npp.hold_signals,
  path = function()
    count = count + 1
    return ("%s/%d"):format(scratch, count)
  end,
  adapter = function(made)
    made.model:save_adapter(made.path)
    return made.path
  end,
  checkpoint = function(made)
    local parts = { model = made.model, optimizer = made.optimizer, pipeline = made.pipeline }
    npp.checkpoint.save(made.path, parts)
    return made.path
  end,
}

-- Parameters by which the library's own modules pass things to each other. No manual has them.
calls.INTERNAL = {
  ["data:longest"] = "task",
  ["model:generate"] = "memory",
  ["npp.load"] = "awaits_adapter",
  ["npp.train"] = "objective sharing",
  ["plan:predict"] = "measured",
}

local function trainer(own)
  local settings = { model = "$model", data = "$data", output_dir = "$path", batch_size = 2 }
  return { tables.merge(settings, { max_steps = 1, disable_tqdm = true }, own) }
end

local function first_logits(output)
  return { logprobs = output:token_logprobs() }
end

local PARTS = { model = "$model", optimizer = "$optimizer", pipeline = "$pipeline" }
local REWARD = preferences.low_ids

-- `on` names a method's object, if that is not the one of its kind. What takes no argument but its
-- object needs no entry.
calls.RIGHT = {
  ["data:batches"] = { 2, {} },
  ["data:filter"] = { type },
  ["data:longest"] = { 1 },
  ["data:map"] = { nothing },
  ["data:pack"] = { 16 },
  ["data:row"] = { 1 },
  ["data:show"] = { 1 },
  ["data:shuffle"] = { 1 },
  ["data:split"] = { 0.5, 1 },

  ["model:activations"] = { IDS, "lm_head", {} },
  ["model:add_adapter"] = { "second", {} },
  ["model:add_lora"] = { {}, on = "bare" },
  ["model:add_value_head"] = {},
  ["model:apply_map"] = { "$map" },
  ["model:delete_adapter"] = { "default" },
  ["model:disable_adapter"] = { nothing },
  ["model:embed"] = { { input_ids = IDS }, on = "clip" },
  ["model:generate"] = { IDS, { max_new_tokens = 1 } },
  ["model:hook"] = { "lm_head", nothing, {} },
  ["model:load_adapter"] = { "$adapter", {}, on = "bare" },
  ["model:logits"] = { IDS },
  ["model:place"] = { "cpu:0", {} },
  ["model:plan"] = { { max_length = 4, batch_size = 1 } },
  ["model:predict"] = { { input_ids = IDS }, {}, on = "classifier" },
  ["model:record"] = { { extents = { tokens = 4, rows = 1, targets = 4 } }, nothing },
  ["model:resident_bytes"] = { "cpu:0" },
  ["model:resize_token_embeddings"] = { 70, {}, on = "bare" },
  ["model:save_adapter"] = { "$path", {} },
  ["model:save_merged"] = { "$path", { verbose = false } },
  ["model:set_adapter"] = { "default" },
  ["model:set_dtype"] = { "f32" },
  ["model:set_trainable"] = { { "ln_f" }, true },

  ["npp.checkpoint.latest"] = { scratch },
  ["npp.checkpoint.load"] = { "$checkpoint", PARTS },
  ["npp.checkpoint.save"] = { "$path", PARTS },
  ["npp.data.from"] = { ROWS, {} },
  ["npp.data.labels"] = { TEXTS, "label", {} },
  ["npp.data.load"] = { TEXTS, { tokenizer = "$tokenizer" } },
  ["npp.data.records"] = { TEXTS, {} },
  ["npp.dpo"] = trainer { data = "$pairs" },
  ["npp.evaluate"] = { { model = "$model", data = "$data" } },
  ["npp.full"] = { { 2 }, 1, {} },
  ["npp.grpo"] = trainer {
    data = "$prompts",
    reward_funcs = REWARD,
    num_generations = 2,
    max_completion_length = 2,
  },
  ["npp.json.decode"] = { "{}", "a text", {} },
  ["npp.json.encode"] = { {} },
  ["npp.json.is_ordered"] = { {} },
  ["npp.json.keys"] = { {} },
  ["npp.json.ordered"] = { { a = 1 }, { "a" } },
  ["npp.json.read"] = { OBJECT, {} },
  ["npp.json.write"] = { "$path", {} },
  ["npp.load"] = { tiny.path "gpt2", { dtype = "f32" } },
  ["npp.media.processor"] = { require("support.media").vit(), {} },
  ["npp.metrics.accuracy"] = { { 1 }, { 1 } },
  ["npp.metrics.rouge"] = { { "a" }, { "a" }, {} },
  ["npp.metrics.rouge_scores"] = { "a", "a", {} },
  ["npp.metrics.wer"] = { { "a" }, { "a" } },
  ["npp.optim.adamw"] = { { "$weight" }, {} },
  ["npp.pipeline"] = { "$model", {} },
  ["npp.ppo"] = trainer {
    model = "$critic",
    data = "$prompts",
    reward_model = REWARD,
    response_length = 2,
  },
  ["npp.profile"] = { nothing, {} },
  ["npp.register_family"] = { "misused", require "npp.models.llama" },
  ["npp.safetensors.load"] = { tiny.path "gpt2" .. "/model.safetensors", "cpu:0" },
  ["npp.safetensors.save"] = { "$path", { a = "$tensor" } },
  ["npp.schedules.1f1b"] = { SHAPE },
  ["npp.schedules.actions"] = { npp.schedules.naive, SHAPE },
  ["npp.schedules.from_clock"] = { math.max },
  ["npp.schedules.gpipe"] = { SHAPE },
  ["npp.schedules.in_waves"] = { npp.schedules.naive, 1 },
  ["npp.schedules.interleaved"] = { SHAPE },
  ["npp.schedules.is_ours"] = { nothing },
  ["npp.schedules.naive"] = { SHAPE },
  ["npp.schedules.name"] = { nothing },
  ["npp.sweep"] = trainer { model = "$bare", grid = { r = { 2 } } },
  ["npp.tensor"] = { { 1 }, {} },
  ["npp.train"] = trainer {},
  ["npp.train_reward"] = trainer { model = "$classifier", data = "$ranked" },

  ["optimizer:moments_of"] = { "$weight" },

  ["pipeline:compute"] = { ROWS, first_logits },
  ["pipeline:evaluate"] = { ROWS },
  ["pipeline:measure"] = { ROWS },
  ["pipeline:plan"] = { ROWS },
  ["pipeline:predict"] = { ROWS },
  ["pipeline:restore"] = { "$state" },
  ["pipeline:row_losses"] = { on = "stepped" },
  ["pipeline:step"] = { ROWS },

  ["plan:add_phase"] = { "mine", { ["cpu:0"] = 1 } },
  ["plan:predict"] = { "$model" },

  ["signals:allow"] = { nothing },

  ["tensor:assign"] = { "$other" },
  ["tensor:backward"] = { on = "sum" },
  ["tensor:bytes"] = { 0, 4 },
  ["tensor:cast"] = { "f16" },
  ["tensor:columns"] = { 1, 1 },
  ["tensor:copy_from"] = { "$other" },
  ["tensor:gather"] = { "$index" },
  ["tensor:item"] = { on = "index" },
  ["tensor:less"] = { "$other" },
  ["tensor:matmul"] = { "$other" },
  ["tensor:maximum"] = { "$other" },
  ["tensor:mean"] = { 1 },
  ["tensor:minimum"] = { "$other" },
  ["tensor:move"] = { "cpu:0" },
  ["tensor:norm"] = { 1 },
  ["tensor:requires_grad"] = { true },
  ["tensor:reshape"] = { { 4 } },
  ["tensor:slice"] = { 1, 1, 1 },
  ["tensor:sum"] = { 1 },
  ["tensor:to"] = { "cpu:0" },

  ["tokenizer:add_special_tokens"] = { { pad_token = "<pad>" } },
  ["tokenizer:add_tokens"] = { { "<new>" } },
  ["tokenizer:decode"] = { IDS, {} },
  ["tokenizer:encode"] = { "two", {} },
  ["tokenizer:id_to_token"] = { 1 },
  ["tokenizer:language_id"] = { "en_XX", on = "translator" },
  ["tokenizer:save"] = { "$path" },
  ["tokenizer:stream"] = { {} },
  ["tokenizer:token_to_id"] = { "a" },
}

return calls
