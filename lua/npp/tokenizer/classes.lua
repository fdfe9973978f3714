-- transformers' tokenizer classes. Each has default special tokens, and supplies what a checkpoint
-- without tokenizer.json leaves unsaid: how text is normalized, cut, framed and decoded.
local core = require "npp.core"
local errors = require "npp.errors"
local json = require "npp.json"
local models = require "npp.tokenizer.models"
local sentencepiece = require "npp.tokenizer.sentencepiece"

---@class npp.TokenizerClass
---@field roles table<string, string>
---@field mask_takes_space? boolean the mask stands for a word and the space before it
---@field file? string the file that its vocabulary is in
---@field fields? table what its tokenizer_config.json need not say
---@field describe? fun(source: npp.Source, settings: npp.TokenizerConfig, path: string): table
---  a tokenizer.json, but for the post-processor
---@field frame? fun(settings: npp.TokenizerConfig, id_of: npp.RoleLookup): table the post-processor

---@alias npp.RoleLookup fun(role: string): string, integer

local END, MARK = "<|endoftext|>", "\u{2581}"
local CLIP_WORD = [[<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|]]
  .. [[\p{L}+|\p{N}|[^\s\p{L}\p{N}]+]]
local QWEN2_WORD = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|]]
  .. [[ ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+]]

local function sequence(key, ...)
  return { type = "Sequence", [key] = { ... } }
end

local function replace(old, new)
  return { type = "Replace", pattern = { String = old }, content = new }
end

local function split(regex, behavior, invert)
  return { type = "Split", pattern = { Regex = regex }, behavior = behavior, invert = invert }
end

local function byte_level(add_prefix_space, use_regex)
  local step = { type = "ByteLevel", trim_offsets = true }
  step.add_prefix_space, step.use_regex = add_prefix_space, use_regex
  return step
end

local function metaspace(scheme, cuts)
  return { type = "Metaspace", replacement = MARK, prepend_scheme = scheme, split = cuts }
end

---@param single string words such as "cls A sep": A and B are the texts, and the rest roles
---@param pair string where a word that ends in 1 has that type id
---@param id_of npp.RoleLookup
---@return table
local function template(single, pair, id_of)
  local special_tokens = json.ordered({}, {})
  local function items(words)
    local list = {}
    for name, digit in words:gmatch "(%a+)(1?)" do
      local kind = #name > 1 and "SpecialToken" or "Sequence"
      if #name > 1 then
        local text, id = id_of(name .. "_token")
        name, special_tokens[text] = text, { id = text, ids = { id }, tokens = { text } }
      end
      list[#list + 1] = { [kind] = { id = name, type_id = #digit } }
    end
    return list
  end
  local step = { type = "TemplateProcessing", special_tokens = special_tokens }
  step.single, step.pair = items(single), items(pair)
  return step
end

local function always(single, pair)
  return function(_, id_of)
    return template(single, pair, id_of)
  end
end

---@param adds_bos boolean unless tokenizer_config.json says otherwise
local function bos_and_eos(adds_bos)
  return function(settings, id_of)
    local function word(role, default)
      local wanted = settings.field(("add_%s_token"):format(role), "boolean", default)
      return wanted and settings.roles[role .. "_token"] and role or ""
    end
    local single = ("%s A %s"):format(word("bos", adds_bos), word("eos", false))
    return template(single, single .. " " .. single:gsub("A", "B"):gsub("%a+", "%01"), id_of)
  end
end

local function roberta_frame(cls, sep, trims)
  return function(settings, id_of)
    return {
      type = "RobertaProcessing",
      cls = { id_of(cls) },
      sep = { id_of(sep) },
      trim_offsets = trims and settings.field("trim_offsets", "boolean", true),
      add_prefix_space = trims and settings.field("add_prefix_space", "boolean", false),
    }
  end
end

local function describe_gpt2(source, settings)
  return {
    model = models.bpe(source),
    pre_tokenizer = byte_level(settings.field("add_prefix_space", "boolean", false), true),
    decoder = byte_level(true, true),
  }
end

local function describe_qwen2(source, settings)
  local description = describe_gpt2(source, settings)
  description.pre_tokenizer.use_regex = false
  description.pre_tokenizer =
    sequence("pretokenizers", split(QWEN2_WORD, "Isolated", false), description.pre_tokenizer)
  description.normalizer = { type = "NFC" }
  return description
end

local function describe_clip(source, settings)
  local model = models.bpe(source)
  model.end_of_word_suffix, model.unk_token = "</w>", settings.roles.unk_token
  local spaces = { type = "Replace", pattern = { Regex = [[\s+]] }, content = " " }
  return {
    model = model,
    normalizer = sequence("normalizers", { type = "NFC" }, spaces, { type = "Lowercase" }),
    pre_tokenizer = sequence(
      "pretokenizers",
      split(CLIP_WORD, "Removed", true),
      byte_level(false, true)
    ),
    decoder = byte_level(true, true),
  }
end

local function describe_bert(source, settings, path)
  local is_basic = settings.field("do_basic_tokenize", "boolean", true)
  if not is_basic or next(settings.field("never_split", "table", {})) then
    local key = is_basic and "never_split" or "do_basic_tokenize"
    errors.raise("%s: tokenizer_config.json: this '%s' is not supported", source.name, key)
  end
  return {
    model = models.wordpiece(path, settings.roles.unk_token),
    normalizer = {
      type = "BertNormalizer",
      clean_text = true,
      handle_chinese_chars = settings.field("tokenize_chinese_chars", "boolean", true),
      strip_accents = settings.field("strip_accents", "boolean"),
      lowercase = settings.field("do_lower_case", "boolean", true),
    },
    pre_tokenizer = { type = "BertPreTokenizer" },
    decoder = { type = "WordPiece", prefix = "##", cleanup = true },
  }
end

---The model, and as added tokens the pieces that SentencePiece never cuts or never makes.
---@param file npp.SentencePiece
---@param settings npp.TokenizerConfig
---@return table
local function describe_pieces(file, settings)
  local added, has_role = {}, {}
  for _, text in pairs(settings.roles) do
    has_role[text] = true
  end
  for _, piece in ipairs(file.pieces) do
    if piece.kind == "control" or piece.kind == "user_defined" then
      local special = piece.kind == "control" or has_role[piece.text] == true
      added[#added + 1] = { content = piece.text, special = special, normalized = false }
    end
  end
  return { model = models.sentencepiece(file), added_tokens = added }
end

---T5's and XLM-R's way: normalized words, each with a leading mark.
local function describe_words(file, settings, scheme)
  local description = describe_pieces(file, settings)
  description.normalizer = file.charsmap
    and { type = "Precompiled", precompiled_charsmap = core.base64(file.charsmap) }
  description.decoder = metaspace(scheme, true)
  description.pre_tokenizer =
    sequence("pretokenizers", { type = "WhitespaceSplit" }, description.decoder)
  return description
end

local function describe_t5(source, settings, path)
  local file = sentencepiece.read(path)
  local count = settings.field("extra_ids", "integer", 100)
  if count < 0 or count > 100000 then
    errors.raise("%s: tokenizer_config.json: 'extra_ids' cannot be %d", source.name, count)
  end
  for number = count - 1, 0, -1 do
    local text = ("<extra_id_%d>"):format(number)
    table.insert(file.pieces, { text = text, score = 0.0, kind = "control" })
  end
  return describe_words(file, settings, "always")
end

---fairseq has four tokens where SentencePiece has three, so every other id is one higher.
local function describe_xlm_roberta(_, settings, path)
  local file = sentencepiece.read(path)
  local function token(text)
    return { text = text, score = 0.0, kind = text == "<unk>" and "unknown" or "control" }
  end
  local pieces = { token "<s>", token "<pad>", token "</s>", token "<unk>" }
  file.pieces = table.move(file.pieces, 4, #file.pieces, 5, pieces)
  table.insert(pieces, token "<mask>")
  local has_space = settings.field("add_prefix_space", "boolean", true)
  return describe_words(file, settings, has_space and "always" or "never")
end

local function describe_gemma(_, settings, path)
  local description = describe_pieces(sentencepiece.read(path), settings)
  description.normalizer = replace(" ", MARK)
  description.decoder = sequence(
    "decoders",
    replace(MARK, " "),
    { type = "ByteFallback" },
    { type = "Fuse" }
  )
  return description
end

local function describe_llama(source, settings, path)
  local description = describe_gemma(source, settings, path)
  local scheme = "never"
  if settings.field("add_prefix_space", "boolean", true) then
    scheme = settings.field("legacy", "boolean") and "always" or "first"
    table.insert(
      description.decoder.decoders,
      { type = "Strip", content = " ", start = 1, stop = 0 }
    )
  end
  description.normalizer, description.pre_tokenizer = nil, metaspace(scheme, false)
  return description
end

---@param list string as in "bos=<s> eos=</s>"
---@return table<string, string>
local function roles(list)
  local texts = {}
  for role, text in list:gmatch "(%a+)=(%S+)" do
    texts[role .. "_token"] = text == "END" and END or text
  end
  return texts
end

local ROBERTA_ROLES = roles "bos=<s> cls=<s> eos=</s> sep=</s> unk=<unk> pad=<pad> mask=<mask>"

---@type table<string, npp.TokenizerClass>
local by_name = {
  BertTokenizer = {
    roles = roles "unk=[UNK] sep=[SEP] pad=[PAD] cls=[CLS] mask=[MASK]",
    file = "vocab.txt",
    fields = { model_input_names = { "input_ids", "token_type_ids", "attention_mask" } },
    describe = describe_bert,
    frame = always("cls A sep", "cls A sep B1 sep1"),
  },
  CLIPTokenizer = {
    roles = roles "bos=<|startoftext|> eos=END unk=END pad=END",
    file = "vocab.json",
    describe = describe_clip,
    frame = roberta_frame("bos_token", "eos_token", false),
  },
  GemmaTokenizer = {
    roles = roles "bos=<bos> eos=<eos> unk=<unk> pad=<pad> mask=<mask>",
    file = "tokenizer.model",
    fields = { padding_side = "left" },
    describe = describe_gemma,
    frame = bos_and_eos(true),
  },
  GPT2Tokenizer = {
    roles = roles "bos=END eos=END unk=END",
    file = "vocab.json",
    describe = describe_gpt2,
    frame = bos_and_eos(false),
  },
  GPTNeoXTokenizer = { roles = roles "bos=END eos=END unk=END pad=<|padding|>" },
  LlamaTokenizer = {
    roles = roles "bos=<s> eos=</s> unk=<unk>",
    file = "tokenizer.model",
    fields = { padding_side = "left" },
    describe = describe_llama,
    frame = bos_and_eos(true),
  },
  Qwen2Tokenizer = {
    roles = roles "eos=END unk=END pad=END",
    file = "vocab.json",
    describe = describe_qwen2,
    frame = bos_and_eos(false),
  },
  RobertaTokenizer = {
    roles = ROBERTA_ROLES,
    mask_takes_space = true,
    file = "vocab.json",
    describe = describe_gpt2,
    frame = roberta_frame("cls_token", "sep_token", true),
  },
  T5Tokenizer = {
    roles = roles "eos=</s> unk=<unk> pad=<pad>",
    file = "spiece.model",
    describe = describe_t5,
    frame = always("A eos", "A eos B eos"),
  },
  WhisperTokenizer = { roles = roles "bos=END eos=END unk=END" },
  BloomTokenizer = { roles = roles "bos=<s> eos=</s> unk=<unk> pad=<pad>" },
  XLMRobertaTokenizer = {
    roles = ROBERTA_ROLES,
    file = "sentencepiece.bpe.model",
    describe = describe_xlm_roberta,
    frame = always("bos A eos", "bos A eos eos B eos"),
  },
}
by_name.BartTokenizer = by_name.RobertaTokenizer
by_name.ElectraTokenizer = by_name.BertTokenizer
by_name.DistilBertTokenizer = setmetatable({ fields = {} }, { __index = by_name.BertTokenizer })

local classes = { by_name = by_name, of_model = {} }

for class, model_types in pairs {
  Bert = "bert electra",
  Bloom = "bloom",
  CLIP = "clip",
  DistilBert = "distilbert",
  Gemma = "gemma gemma2 gemma3 gemma3_text",
  GPT2 = "gpt2 gpt_neo gptj opt",
  GPTNeoX = "gpt_neox",
  Llama = "llama mistral mixtral",
  Qwen2 = "qwen2 qwen2_moe qwen3 qwen3_moe",
  Roberta = "roberta bart",
  T5 = "t5 mt5",
  Whisper = "whisper",
  XLMRoberta = "xlm-roberta",
} do
  for model_type in model_types:gmatch "%S+" do
    classes.of_model[model_type] = class .. "Tokenizer"
  end
end

---The class that goes with a checkpoint's files, for one that names no class and no model type.
---@param source npp.Source
---@return string? class nil if it has no vocabulary file at all
function classes.guess(source)
  for name in ("GPT2 Llama T5 XLMRoberta Bert"):gmatch "%S+" do
    if source:find(by_name[name .. "Tokenizer"].file) then
      return name .. "Tokenizer"
    end
  end
  return source:find "merges.txt" and "GPT2Tokenizer"
end

return classes
