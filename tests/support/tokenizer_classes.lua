-- The fixtures of tests/reference/tokenizer_classes.py, and our way to make each of their calls.
local core = require "npp.core"
local json = require "npp.json"

local ROOT = "tests/fixtures/tokenizer_classes/"

local classes = { root = ROOT, names = core.list_directory(ROOT) }
table.sort(classes.names)

function classes.expected(name)
  return json.read(ROOT .. name .. "/expected.json", { keep_order = true })
end

-- Python counts characters from 0, and leaves the end out.
local function byte_spans(text, spans)
  local converted = {}
  for i, span in ipairs(spans) do
    converted[i] = { utf8.offset(text, span[1] + 1), utf8.offset(text, span[2] + 1) - 1 }
  end
  return converted
end

function classes.answer(tokenizer, call)
  for _, key in ipairs { "src_lang", "tgt_lang" } do
    if call[key] then
      tokenizer[key] = call[key]
    end
  end
  if call.decode then
    return tokenizer:decode(call.decode, { skip_special_tokens = call.skip })
  elseif call.messages then
    local options = { add_generation_prompt = call.messages[#call.messages].role ~= "assistant" }
    return { input_ids = tokenizer:apply_chat_template(call.messages, options) }
  elseif call.boxes then
    return tokenizer:encode_words(call.text_pair or call.text, {
      boxes = call.boxes,
      word_labels = call.word_labels,
      question = call.text_pair and call.text,
    })
  elseif call.entity_spans then
    return tokenizer:encode_entities(call.text, {
      task = call.task,
      spans = byte_spans(call.text, call.entity_spans),
      entities = call.entities,
      pair = call.text_pair,
      pair_spans = call.text_pair and byte_spans(call.text_pair, call.entity_spans_pair),
      pair_entities = call.entities_pair,
    })
  end
  local text = call.prefix_text or call.text or call.text_target
  local options = {
    pair = call.prefix_text and call.text or call.text_pair,
    is_target = call.text_target ~= nil,
    add_special_tokens = call.add_special_tokens,
  }
  local ids = tokenizer:encode(text, options)
  options.offsets = true
  local again, details = tokenizer:encode(text, options)
  assert(table.concat(ids, " ") == table.concat(again, " "), "offsets change the ids")
  return { input_ids = ids, token_type_ids = details.type_ids }
end

function classes.assert_agrees(tokenizer, expected)
  local assert = require "luassert"
  for _, case in ipairs(expected.results) do
    local ours = classes.answer(tokenizer, case.call)
    if type(ours) == "table" and not case.result.token_type_ids then
      ours.token_type_ids = nil -- the model takes none
    end
    assert.same(case.result, ours, json.encode(case.call))
  end
  for _, field in ipairs { "vocab_size", "eos_token_id", "pad_token_id" } do
    assert.equal(expected[field], tokenizer[field], field)
  end
end

return classes
