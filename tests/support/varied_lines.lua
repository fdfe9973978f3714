-- Seeded lines for comparing tokenizers: prose with accents, other scripts, emoji, code, numbers,
-- odd spacing, special tokens and characters drawn from whole Unicode blocks.
local function words(text)
  local list = {}
  for word in text:gmatch "%S+" do
    list[#list + 1] = word
  end
  return list
end

local ENGLISH = words [[
the the the of of and and to to a a in is that it was for on are as with they at be this from have
or by one had not but what all were when we there can an your which their said if will each about
harbour ferry lighthouse keeper morning weather government international unbelievable thoroughly
photosynthesis misunderstanding quarterly neighbours rehearsal algorithm don't isn't she'd I'm
they're we'll you've it's keeper’s DON'T NASA McDonald iPhone e.g. U.S.A. well-known re-enter
]]
local ACCENTED = words [[
café crème brûlée naïve façade Ångström Straße größer señor mañana São coração İstanbul ışık Łódź
żółć Příliš žluťoučký Việt tiếng phở Ærø þjóð œuvre ǅ ﬁnance oﬃce Ⅷ ™ № ½ ¾ x² µm ＡＢＣ ｶﾞｷﾞ ㈱ ㋿
]]
local SCRIPTS = words [[
港の船は朝に出ます。 東京タワー コーヒー 我们今天去图书馆， 機器學習 𠮷野家 배는 아침에 떠난다
Лодка уходит утром ЁЛКА Ελληνικά ΟΔΟΣ ᾯ مرحبا بالعالم ﷺ ٣٤٥ שָׁלוֹם नमस्ते क्षत्रिय ৳১২৩ தமிழ்
สวัสดีครับ น้ำ ქართული Հայերեն አማርኛ ᏣᎳᎩ 「引用」 …… —
]]
local EMOJI = words [[
😀 🚢🚢 👩‍👩‍👧 👍🏽 🇳🇴🇯🇵 ❤️ ☕ 1️⃣ 🏳️‍🌈 🧑🏿‍🚀 🥲 🫠 ©️ ‼ :-) ¯\_(ツ)_/¯ → ∑ ∞ € ░▒▓
]]
local CODE = words [[
def for(i=0;i<n;i++) return x[i]+=y->z; #include<stdio.h> {"key":[1,2.5e-3,null]} </div> && || !=
self.__init__() camelCaseName snake_case_name SELECT*FROM 0xDEADBEEF ~/.config/a.b $((1+2)) ``` ===
user@example.org /* */ // \n "quoted" 'single' ...... ------ !!! ##sub @@ %s <0x0A> ▁ ▁▁a Ġ
]]
local SPECIAL = words [[
<|endoftext|> <|im_start|> <|im_end|> <s> </s> <pad> <unk> <mask> [CLS] [SEP] [MASK] [UNK] [mask]
<extra_id_0> <extra_id_17> <|en|> <|transcribe|> <|0.00|> <|endoftext <extra_id_
]]
local MARKS = { "\u{301}", "\u{308}", "\u{323}\u{307}", "\u{307}\u{323}", "\u{3099}", "\u{20D7}" }
local ODD_GAPS = {
  "",
  "",
  "  ",
  "    ",
  (" "):rep(19),
  "\t",
  "\t\t",
  "\n",
  "\n\n",
  "\r\n",
  " \n ",
  "\u{A0}",
  "\u{2003}",
  "\u{3000}",
  "\u{200B}",
  "\u{200D}",
  "\u{AD}",
  "\u{FEFF}",
  "\u{85}",
  "\u{2028}",
  "\v",
  "\0",
  "\x1B",
  "\x7F",
  "\u{FFFD}",
}
local BLOCKS = {
  { 0x21, 0x7E },
  { 0xA0, 0x52F },
  { 0x590, 0x1FFF },
  { 0x2000, 0x33FF },
  { 0x4E00, 0x9FFF },
  { 0xAC00, 0xD7A3 },
  { 0xF900, 0xFFEF },
  { 0x1D400, 0x1D7FF },
  { 0x1F100, 0x1FAFF },
}

return function(count, seed)
  local state = seed
  local function random(limit)
    state = state * 6364136223846793005 + 1442695040888963407
    return (state >> 33) % limit + 1
  end
  local function pick(list)
    return list[random(#list)]
  end
  local function from(list)
    return function()
      return pick(list)
    end
  end
  local function from_block()
    local block, codes = pick(BLOCKS), {}
    for i = 1, random(5) do
      codes[i] = block[1] + random(block[2] - block[1] + 1) - 1
    end
    return utf8.char(table.unpack(codes))
  end
  local function number()
    local digits = tostring(random(1 << 30) * random(1 << 30)):sub(1, random(18))
    return digits .. pick { "", "", ".5", "%", ",000", ("0"):rep(random(30)) }
  end
  local function decomposed()
    return pick(ENGLISH) .. pick(MARKS) .. pick { "", "s", "か" .. pick(MARKS) }
  end
  local function long_word()
    return pick(ENGLISH):rep(random(4) == 1 and 30 or 3)
  end
  local english = from(ENGLISH)
  local kinds = { from(ACCENTED), from(SCRIPTS), from(EMOJI), from(CODE), from(SPECIAL) }
  table.move({ from_block, number, decomposed, long_word, english }, 1, 5, 6, kinds)

  local lines = {}
  for i = 1, count do
    local theme, odd = pick(kinds), random(3) == 1
    local parts = { odd and pick(ODD_GAPS) or "" }
    for _ = 1, random(40) - 1 do
      local choice = random(10)
      parts[#parts + 1] = (choice <= 5 and english or choice <= 9 and theme or pick(kinds))()
      parts[#parts + 1] = random(8) == 1 and pick { ",", ".", "?", ":" } or ""
      parts[#parts + 1] = odd and random(3) == 1 and pick(ODD_GAPS) or " "
    end
    lines[i] = table.concat(parts, "", 1, math.max(#parts - random(2) + 1, 1))
  end
  return lines
end
