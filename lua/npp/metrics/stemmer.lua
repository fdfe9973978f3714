-- Porter's stemmer, with the departures that NLTK makes by default, as rouge-score uses it. It
-- takes words of four or more lower-case letters and digits.

---@param text string pairs such as "ending=replacement"
---@return table<string, string>
local function replacements(text)
  local map = {}
  for from, to in text:gmatch "(%a+)=?(%a*)" do
    map[from] = to
  end
  return map
end

local IRREGULAR = replacements [[
  skies=sky dying=die lying=lie tying=tie news=news innings=inning inning=inning outings=outing
  outing=outing cannings=canning canning=canning howe=howe proceed=proceed exceed=exceed
  succeed=succeed
]]
local PLURALS = replacements "sses=ss ies=i ss=ss s"
local DOUBLE_SUFFIXES = replacements [[
  ational=ate tional=tion enci=ence anci=ance izer=ize bli=ble alli=al entli=ent eli=e ousli=ous
  ization=ize ation=ate ator=ate alism=al iveness=ive fulness=ful ousness=ous aliti=al iviti=ive
  biliti=ble fulli=ful
]]
local SUFFIXES = replacements "icate=ic ative alize=al iciti=ic ical=ic ful ness"
local LAST_SUFFIXES =
  replacements "al ance ence er ic able ible ant ement ment ent ou ism ate iti ous ive ize"

---@param word string
---@return string shape "v" for each vowel and "c" for the rest; y is a vowel after a consonant
local function shape_of(word)
  local kind = "v"
  return (
    word:gsub(".", function(letter)
      kind = (letter:find "[aeiou]" or letter == "y" and kind == "c") and "v" or "c"
      return kind
    end)
  )
end

---@param word string
---@return integer syllables Porter's measure: how often a consonant follows a vowel
local function measure(word)
  return select(2, shape_of(word):gsub("vc", ""))
end

---@param word string
---@return boolean whether it ends in a short syllable, as "hop" does
local function ends_short(word)
  local shape = shape_of(word)
  return shape == "vc" or shape:find "cvc$" ~= nil and not word:find "[wxy]$"
end

---Replaces the longest of the endings, if the stem before it has at least that measure.
---@param word string
---@param endings table<string, string>
---@param least integer
---@return string
local function replace(word, endings, least)
  for start = math.max(#word - 6, 1), #word do
    local replacement, stem = endings[word:sub(start)], word:sub(1, start - 1)
    if replacement then
      return measure(stem) >= least and stem .. replacement or word
    end
  end
  return word
end

---@param word string
---@return string word less -ed or -ing
local function without_tense(word)
  if word:find "ied$" then
    return word:sub(1, #word == 4 and -2 or -3)
  elseif word:find "eed$" then
    return measure(word:sub(1, -4)) > 0 and word:sub(1, -2) or word
  end
  local stem = word:match "^(.*)ed$" or word:match "^(.*)ing$"
  if not stem or not shape_of(stem):find "v" then
    return word
  elseif stem:find "at$" or stem:find "bl$" or stem:find "iz$" then
    return stem .. "e"
  elseif stem:find "(.)%1$" and shape_of(stem):find "c$" then
    return stem:find "[lsz]$" and stem or stem:sub(1, -2)
  end
  return measure(stem) == 1 and ends_short(stem) and stem .. "e" or stem
end

---@param word string
---@return string
local function without_suffixes(word)
  word = replace(word, { alli = "al" }, 1)
  if word:find "logi$" then
    word = measure(word:sub(1, -4)) > 0 and word:sub(1, -2) or word
  else
    word = replace(word, DOUBLE_SUFFIXES, 1)
  end
  word = replace(word, SUFFIXES, 1)
  return replace(word, word:find "[st]ion$" and { ion = "" } or LAST_SUFFIXES, 2)
end

---@param word string
---@return string stem
return function(word)
  if IRREGULAR[word] then
    return IRREGULAR[word]
  end
  word = without_tense(word:match "^(.ie)s$" or replace(word, PLURALS, 0))
  if #word > 2 and word:find "y$" and shape_of(word):find "c.$" then
    word = word:sub(1, -2) .. "i"
  end
  word = without_suffixes(word)
  local stem = word:match "^(.*)e$"
  if stem and (measure(stem) > 1 or measure(stem) == 1 and not ends_short(stem)) then
    word = stem
  end
  return word:find "ll$" and measure(word:sub(1, -2)) > 1 and word:sub(1, -2) or word
end
