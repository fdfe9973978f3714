-- The words of a page with their boxes, as the tokenizers of LayoutLMv3 and LayoutXLM encode them
-- for LiLT.
local errors = require "npp.errors"
local options = require "npp.options"

local layout = {}

local CALLER, IGNORED = "tokenizer:encode_words", -100
local BARE, NOWHERE = { add_special_tokens = false }, { 0, 0, 0, 0 }
local OPTIONS = {
  boxes = { "table", required = true },
  word_labels = { "table" },
  question = { "string" },
}

---The box of a token that is on no page.
---@param tokenizer npp.Tokenizer
---@param role "cls"|"sep"|"pad" the last is for the tokens of a question
---@return integer[]
function layout.box_of(tokenizer, role)
  local key, settings = role .. "_token_box", tokenizer.settings
  return settings.field(key, "table", settings.known[key] or NOWHERE)
end

---A row for a model that reads pages: the ids of words, with their boxes.
---@param tokenizer npp.Tokenizer
---@param words string[]
---@param settings npp.WordOptions
---@return npp.Row
function layout.encode(tokenizer, words, settings)
  options.value(CALLER .. ": the words", words, { "table", required = true })
  settings = options.check(CALLER, settings, OPTIONS)
  for _, name in ipairs { "boxes", "word_labels" } do
    if settings[name] and #settings[name] ~= #words then
      errors.raise("%s: '%s' has %d items, for %d words", CALLER, name, #settings[name], #words)
    end
  end
  errors.check(
    tokenizer.cls_token and tokenizer.sep_token,
    ("%s: %s has no cls_token or no sep_token"):format(CALLER, tokenizer.name)
  )
  local labels_all = not tokenizer.settings.field("only_label_first_subword", "boolean", true)
  local is_spaced = tokenizer:encode(" a", BARE)[1] == tokenizer:encode("a", BARE)[1]
  local row = { input_ids = {}, bbox = {}, labels = {} }
  local function append(ids, box, label)
    for i, id in ipairs(ids) do
      local token = #row.input_ids + 1
      row.input_ids[token], row.bbox[token] = id, { table.unpack(box) }
      row.labels[token] = (i == 1 or labels_all) and label or IGNORED
    end
  end
  local sep, sep_box = tokenizer.sep_token_id, layout.box_of(tokenizer, "sep")
  append({ tokenizer.cls_token_id }, layout.box_of(tokenizer, "cls"))
  if settings.question then
    append(tokenizer:encode(settings.question, BARE), layout.box_of(tokenizer, "pad"))
    append({ sep, sep }, sep_box)
  end
  for i, word in ipairs(words) do
    options.value(("%s: word %d"):format(CALLER, i), word, { "string" })
    local box = options.value(("%s: box %d"):format(CALLER, i), settings.boxes[i], OPTIONS.boxes)
    word = (is_spaced or word == "") and word or " " .. word
    append(tokenizer:encode(word, BARE), box, settings.word_labels and settings.word_labels[i])
  end
  append({ sep }, sep_box)
  row.labels = settings.word_labels and row.labels
  return row
end

return layout
