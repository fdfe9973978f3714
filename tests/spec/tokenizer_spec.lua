-- Expected values come from tests/reference/tokenizer_cases.py.
local files = require "npp.files"
local json = require "npp.json"
local load = require("npp.tokenizer").load
local shell = require "support.shell"

local ROOT = "tests/fixtures/tokenizers/"
local TEXTS = json.read(ROOT .. "texts.json")
local BARE = { add_special_tokens = false }

local function joined(...)
  local all = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

-- A copy of a fixture with files replaced: by text, by a table as JSON, or by nothing for false.
local function changed(name, replacements)
  local folder = shell.scratch()
  assert(os.execute(("cp %s%s/* %s"):format(ROOT, name, folder)))
  for filename, content in pairs(replacements) do
    os.remove(folder .. "/" .. filename)
    if content then
      local file <close> = assert(io.open(folder .. "/" .. filename, "wb"))
      file:write(type(content) == "table" and json.encode(content) or content)
    end
  end
  return folder
end

local function edited(name, edit)
  local description = json.read(ROOT .. name .. "/tokenizer.json")
  edit(description)
  return changed(name, { ["tokenizer.json"] = description })
end

local function assert_fails(message, action, ...)
  local ok, problem = pcall(action, ...)
  assert.is_false(ok)
  assert.matches(message, problem, 1, true)
end

local function assert_encodes_as(name, tokenizer)
  local expected = json.read(ROOT .. name .. "/expected.json")
  assert.equal(#TEXTS, #expected.ids)
  for i, text in ipairs(TEXTS) do
    assert.same(expected.ids[i], tokenizer:encode(text, BARE), text)
    assert.same(joined(expected.before, expected.ids[i], expected.after), tokenizer:encode(text))
  end
  for _, field in ipairs { "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id" } do
    assert.equal(expected[field], tokenizer[field], field)
  end
end

describe("a tokenizer", function()
  local names = "gpt2 gpt2-vocab gpt2-added gpt2-listed opt smollm2 llama3 qwen2 neox flags "
    .. "unknown unknown-fused uncut"
  for name in names:gmatch "%S+" do
    it("encodes and decodes as the reference does: " .. name, function()
      local tokenizer = load(ROOT .. name)
      assert_encodes_as(name, tokenizer)
      for _, case in ipairs(json.read(ROOT .. name .. "/expected.json").decoded) do
        assert.equal(case[2], tokenizer:decode(case[1]))
        assert.equal(case[3], tokenizer:decode(case[1], { skip_special_tokens = true }))
      end
    end)
  end

  it("cuts as the reference does under every behavior of Split and Digits", function()
    for _, case in ipairs(json.read(ROOT .. "splits.json")) do
      local tokenizer = load(edited("uncut", function(description)
        description.pre_tokenizer = case.pre_tokenizer
      end))
      for text, ids in pairs(case.ids) do
        assert.same(ids, tokenizer:encode(text), json.encode(case.pre_tokenizer) .. text)
      end
    end
  end)

  it("gives OPT its leading </s> without a tokenizer_config.json", function()
    assert_encodes_as("opt", load(changed("opt", { ["tokenizer_config.json"] = false })))
  end)

  it("reads files with a byte order mark and CRLF", function()
    local replacements = {}
    for _, filename in ipairs { "vocab.json", "merges.txt" } do
      local text = files.read(ROOT .. "opt/" .. filename)
      replacements[filename] = "\u{FEFF}" .. text:gsub("\n", "\r\n")
    end
    assert_encodes_as("opt", load(changed("opt", replacements)))
  end)

  it("gives no id to a default special token that the vocabulary lacks", function()
    local tokenizer = load(changed("uncut", { ["tokenizer_config.json"] = false }))
    assert_encodes_as("uncut", tokenizer)
  end)

  it("decodes any text back to itself", function()
    local tokenizer = load(ROOT .. "llama3")
    math.randomseed(1)
    for _ = 1, 200 do
      local codes = {}
      for i = 1, math.random(40) do
        local code = math.random(0, ({ 0x7F, 0x7FF, 0xD7FF, 0x10FFFF })[math.random(4)])
        codes[i] = code >= 0xD800 and code <= 0xDFFF and 32 or code
      end
      local text = utf8.char(table.unpack(codes))
      assert.equal(text, tokenizer:decode(tokenizer:encode(text, BARE)))
    end
  end)

  it("copes with words of 200,000 characters", function()
    local count = 100000
    local tokenizer = load(ROOT .. "qwen2")
    for _, text in ipairs { ("aa"):rep(count), ("th"):rep(count), ("  "):rep(count) .. "x" } do
      assert.is_true(text == tokenizer:decode(tokenizer:encode(text)))
    end
    local marks = tokenizer:decode(tokenizer:encode("q" .. ("\u{301}\u{323}"):rep(count)))
    assert.is_true(marks == "q" .. ("\u{323}"):rep(count) .. ("\u{301}"):rep(count))
  end)

  it("loads from a source, and prints its special tokens", function()
    local source = require("npp.source").open(ROOT .. "opt")
    local shown = "Tokenizer(%sopt, 420 tokens, bos </s> = 2, eos </s> = 2, pad <pad> = 1)"
    assert.equal(shown:format(ROOT), tostring(load(source)))
  end)

  it("is nil for a checkpoint without one", function()
    assert.is_nil(load "tests/fixtures/models/gpt2")
  end)

  it("names the byte at which a text stops being UTF-8", function()
    local tokenizer = load(ROOT .. "qwen2")
    for _, bad in ipairs { "\x80", "\xC0\x80", "\xE2\x82", "\xED\xA0\x80", "\xF4\x90\x80\x80" } do
      assert_fails("not valid UTF-8 at byte 3", tokenizer.encode, tokenizer, "ok" .. bad)
    end
  end)

  it("rejects wrong arguments", function()
    local tokenizer = load(ROOT .. "gpt2")
    local encode, decode = tokenizer.encode, tokenizer.decode
    assert_fails("the text must be a string, not 12", encode, tokenizer, 12)
    assert_fails(
      "did you mean 'add_special_tokens'",
      encode,
      tokenizer,
      "",
      { add_special_token = 1 }
    )
    assert_fails("the ids must be a table", decode, tokenizer, 5)
    for _, bad in ipairs { -100, 1.5, "7", 1 << 40 } do
      assert_fails("item 2 is not a token id: " .. bad, decode, tokenizer, { 1, bad })
    end
  end)
end)

describe("loading a tokenizer", function()
  local function sequence(count)
    local steps = {}
    for i = 1, count do
      steps[i] = { type = "Digits" }
    end
    return { type = "Sequence", pretokenizers = steps }
  end
  local function split(pattern, behavior)
    return { type = "Split", pattern = { Regex = pattern }, behavior = behavior }
  end

  -- The path of a field in tokenizer.json, its new value, and the message.
  for _, case in ipairs {
    { "normalizer", { type = "Rot13" }, "normalizer: 'Rot13' is not supported" },
    {
      "normalizer",
      { type = "Sequence", normalizers = { { type = "NFC" }, { type = "ByteLevel" } } },
      "normalizer: 'ByteLevel' is not supported",
    },
    { "normalizer", "NFC", "normalizer: expected an object with a 'type'" },
    { "pre_tokenizer", { type = "UnicodeScripts" }, "pre_tokenizer: 'UnicodeScripts' is not" },
    { "pre_tokenizer", split("(", "Isolated"), "pre_tokenizer: the pattern failed" },
    { "pre_tokenizer", split("a", "Glued"), "pre_tokenizer: there is no behavior 'Glued'" },
    { "pre_tokenizer", sequence(33), "pre_tokenizer: more than 32 steps" },
    { "pre_tokenizer.use_regex", 1, "pre_tokenizer: 'use_regex' must be true or false" },
    { "post_processor.type", "Wrap", "post_processor: 'Wrap' is not supported" },
    { "post_processor.type", "BertProcessing", "post_processor: 'cls' and 'sep' must" },
    { "post_processor.type", "TemplateProcessing", "post_processor: the template 'single'" },
    { "decoder.type", "CTC", "decoder: 'CTC' is not supported" },
    { "model.type", "WordLevel", "model: 'WordLevel' is not supported" },
    { "model.type", "Unigram", "model: 'vocab' must list" },
    { "model.type", "WordPiece", "model: WordPiece needs an 'unk_token'" },
    { "model.dropout", 0.1, "model: BPE with 'dropout' is not supported" },
    { "model.unk_token", "<?>", "model: unk_token '<?>' is not in the vocabulary" },
    { "model.vocab", { "a" }, "model: 'vocab' must map tokens to ids" },
    { "model.vocab", { a = 1 << 40 }, "model: token 'a': an id must be an integer from 0" },
    { "model.vocab", { a = 1, b = 1 }, "model: token 'b': id 1 already belongs to 'a'" },
    { "model.merges", { "a a", "a" }, "model: merge 2: expected two tokens" },
    { "model.merges", { { "Z", "Q" } }, "model: merge 1: 'ZQ' is not in the vocabulary" },
    { "added_tokens", { { id = 3 } }, "added token 1: 'content' must be a string" },
    { "added_tokens", { { content = ("x"):rep(1025) } }, "added token 1: an added token may" },
  } do
    it("refuses " .. case[3], function()
      local folder = edited("gpt2", function(description)
        local parent, key = case[1]:match "^(.*)%.(.*)$"
        local object = parent and description[parent] or description
        object[key or case[1]] = case[2]
      end)
      assert_fails(folder .. "/tokenizer.json: " .. case[3], load, folder)
    end)
  end

  local CONFIG = "tokenizer_config.json"
  -- A fixture, its changed files, and the message.
  for _, case in ipairs {
    { "gpt2", { ["tokenizer.json"] = '{\n"model":\n' }, "tokenizer.json, line 3: invalid JSON" },
    { "gpt2", { [CONFIG] = { split_special_tokens = true } }, "'split_special_tokens' is not" },
    { "gpt2", { [CONFIG] = { eos_token = 2 } }, CONFIG .. ": 'eos_token' must be a string or" },
    { "gpt2", { [CONFIG] = { added_tokens_decoder = { x = "a" } } }, "added token x: its id" },
    { "gpt2", { ["added_tokens.json"] = "[1]" }, "added_tokens.json, line 1: expected a JSON" },
    { "opt", { ["merges.txt"] = false }, "has no file merges.txt" },
    { "opt", { ["merges.txt"] = "#version: 0.2\na a\nZ Q\n" }, "merges.txt, line 3: expected" },
    { "opt", { ["vocab.json"] = "{\n\n," }, "vocab.json, line 3: invalid JSON" },
    { "opt", { [CONFIG] = { tokenizer_class = "XGLMTokenizer" } }, "XGLMTokenizer is not" },
    { "opt", { ["config.json"] = { model_type = "xglm" } }, "model type 'xglm' is not supported" },
  } do
    it("reports " .. case[3], function()
      assert_fails(case[3], load, changed(case[1], case[2]))
    end)
  end
end)
