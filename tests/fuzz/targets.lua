-- What is fuzzed. A target has fixtures, as shell patterns, and uses one that has been changed as a
-- script would. `use` gets a copy of the fixture's folder, and the file in it. It must succeed on
-- the fixtures as they are, but for those that `refused` matches. `short` counts CI's inputs.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local files = require "npp.files"
local jinja = require "npp.jinja"
local json = require "npp.json"
local npp = require "npp"
local pytorch = require "npp.checkpoint.pytorch"
local runs = require "support.runs"
local safetensors = require "npp.safetensors"
local scope = require "npp.scope"
local shell = require "support.shell"
local source = require "npp.source"
local stored_tensors = require "npp.checkpoint.stored"
local tiny = require "support.tiny"
local tokenizers = require "npp.tokenizer"

local targets = {}

local function read_tensors(index)
  for _, stored in pairs(index) do
    if Tensor.KINDS[stored.dtype] then
      stored_tensors.read(stored, "cpu:0"):close()
    end
  end
end

targets.safetensors = {
  fixtures = "checkpoints/torch/*.safetensors checkpoints/version-1/*-2/weights.safetensors",
  short = 500,
  use = function(_, path)
    local header, rest = files.read(path):match "^........(%b{} *)(.*)"
    local file = assert(io.open(path, "r+b"))
    if header and #rest % 4 == 0 then -- so that a header may change its length
      file:write(string.pack("<i8", #header))
    end
    file:close()
    safetensors.metadata(path)
    read_tensors(safetensors.index(path))
  end,
}

targets.pickle = {
  fixtures = "checkpoints/torch/*.bin",
  refused = { "module", "object", "wrapped" },
  short = 1000,
  use = function(_, path)
    read_tensors(pytorch.index(path))
  end,
}

local TEXTS = { "", " Hello,  wörld! It's 2024.\n\n\t<s>[CLS]<|endoftext|> 你好 ｶﾞ 😀 é" }

targets.tokenizer = {
  fixtures = "tokenizers/*/*[^d].json tokenizers/*/*.{txt,model} "
    .. "tokenizer_classes/*/*[^d].json tokenizer_classes/*/*.{txt,model}",
  short = 200,
  use = function(folder)
    local tokenizer = tokenizers.load(source.open(folder))
    for _, text in ipairs(tokenizer and TEXTS or {}) do
      local ids = tokenizer:encode(text, { offsets = true })
      tokenizer:decode(ids)
      tokenizer:decode({ 0, 1, 5, #tokenizer - 1 }, { skip_special_tokens = true })
      tokenizer:encode(text, { pair = "two" })
    end
  end,
}

local AS_WRITTEN = { keep_order = true, keep_nulls = true }
local variables = json.read("tests/fixtures/chat/variables.json", AS_WRITTEN)
variables.bos_token, variables.eos_token = "<s>", "</s>"
variables.messages = json.read("tests/fixtures/chat/chats.json")["several turns"].messages

targets.template = {
  fixtures = "chat/*.jinja",
  short = 1000,
  more = function()
    local texts = {}
    for i, case in ipairs(json.read "tests/fixtures/chat/syntax.json") do
      texts[i] = case.template
    end
    return texts
  end,
  use = function(_, path)
    jinja.compile(files.read(path), path):render(variables, "role")
  end,
}

-- A training checkpoint. Its hashes are made right again, or nothing would get past them.
targets.checkpoint = {
  fixtures = "checkpoints/version-1/checkpoint-4/{state.json,checkpoint.json,*.jsonl,[ow]*}",
  short = 30,
  use = function(folder, path)
    local name = path:match "[^/]*$"
    if name ~= "checkpoint.json" then
      local manifest = json.read "tests/fixtures/checkpoints/version-1/checkpoint-4/checkpoint.json"
      for file in pairs(manifest.files) do
        local _, bytes = core.file_kind(folder .. "/" .. file)
        local sha256 = core.hash_file(folder .. "/" .. file, "sha256", "")
        manifest.files[file] = { bytes = bytes, sha256 = sha256 }
      end
      json.write(folder .. "/checkpoint.json", manifest)
    end
    local output = shell.scratch()
    local _ <close> = scope.on_exit(function()
      files.remove(output)
    end)
    runs.train {
      resume = folder,
      output_dir = output,
      max_steps = 5,
      eval_data = npp.data.from(tiny.rows(3)),
      eval_steps = 2,
      load_best_model_at_end = true,
      early_stopping_patience = 5,
    }
  end,
}

-- A model's checkpoint, of every family, and its adapter.
targets.model = {
  fixtures = "families/*/{config,generation_config}.json models/*/*.index.json "
    .. "checkpoints/quantized/*/config.json checkpoints/bin/llama-deep/*.json",
  refused = { "olmo2", "lilt%-answers" },
  short = 100,
  use = function(folder)
    local model <close> = npp.load(folder, { dtype = "f32" })
    local task = model.net.task
    local pipeline <close> = npp.pipeline(model:add_lora { r = 2 })
    pipeline:plan { task.sample(model.net, model.net.usual_length or 6, 3, 2) }
    model:load_weights()
    if task.generates and not next(model.net.streams) then
      model:generate({ 4, 5, 6 }, { max_new_tokens = 2 })
    end
  end,
}

targets.adapter = {
  fixtures = "adapters/gpt2*/adapter_config.json",
  short = 100,
  use = function(folder)
    local model <close> = tiny.load "gpt2"
    model:load_adapter(folder, { trainable = true })
    npp.pipeline(model):step(tiny.rows(1))
  end,
}

local tokenizer = tokenizers.load(source.open "tests/fixtures/tokenizers/gpt2")
tokenizer.chat_template = files.read "tests/fixtures/chat/qwen2-plain.jinja"

local RECORDS = {
  { input_ids = { 1, 2, 3, 4 }, labels = { -100, 2, 3, 4 }, attention_mask = { 1, 1, 1, 0 } },
  { input_ids = { 1, 2, 3, 4 }, seq_lengths = { 2, 2 }, completion_mask = { 0, 1, 0, 1 } },
  { input_ids = { 1, 2, 3, 4 }, position_ids = { 0, 1, 0, 1 } },
  { prompt = "Two and two", completion = " make four." },
  { messages = variables.messages, tools = { { name = "add" } }, system = "Be brief." },
  { conversations = { { from = "human", value = "Hi" }, { from = "gpt", value = "Hello" } } },
  { instruction = "Add.", input = "2, 2", output = "4" },
}

targets.data = {
  fixtures = "data/pandas-lines.json data/p*[^t].json data/*.{csv,tsv}",
  refused = { "table" },
  short = 400,
  more = function()
    local texts = {}
    for i, record in ipairs(RECORDS) do
      texts[i] = (json.encode(record) .. "\n"):rep(2)
    end
    return texts
  end,
  use = function(_, path)
    for _, packing in ipairs { false, true } do
      local data =
        npp.data.load(path, { tokenizer = tokenizer, max_length = 256, packing = packing })
      for batch in data:batches(2) do
        assert(#batch > 0)
      end
    end
  end,
}

return targets
