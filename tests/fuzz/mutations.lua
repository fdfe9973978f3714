-- Changes of a file, drawn with math.random.
local mutations = {}

local VALUES = {
  "null",
  "true",
  "false",
  "0",
  "1",
  "-1",
  "3",
  "0.5",
  "65536",
  "2147483648",
  "9223372036854775807",
  "-9223372036854775808",
  "1e308",
  '""',
  '"a"',
  '"%"',
  '"\\u0000"',
  '"../a"',
  "[]",
  "[null]",
  "[[]]",
  "[-1]",
  '["a"]',
  "[{}]",
  "{}",
  '{"a":null}',
  '{"1":{}}',
}

-- The first and last position of a value. Those that follow a key are preferred, and each of the
-- keys is as likely as another, however often it stands.
local function some_value(text)
  local starts, seen = {}, {}
  for key, start in text:gmatch(math.random(4) > 1 and '"([%a_]+)": ?()' or "()[%[,:]%s*()") do
    if seen[key] and math.random(4) == 1 then
      starts[seen[key]] = start
    elseif not seen[key] then
      starts[#starts + 1] = start
      seen[key] = #starts
    end
  end
  for _, pattern in ipairs(starts[1] and { "^%b{}", "^%b[]", '^"[^"]*"', "^[%w.+-]+" } or {}) do
    seen.chosen = seen.chosen or starts[math.random(#starts)]
    local first, last = text:find(pattern, seen.chosen)
    if first then
      return first, last
    end
  end
end

-- Replaces a value, by an odd one or by another of the text. JSON stays well formed, so that the
-- change reaches what reads the value. Gives nil if it finds none.
function mutations.json(text)
  local first, last = some_value(text)
  local from, to = some_value(text)
  if not first then
    return nil
  elseif math.random(8) == 1 then -- its key is then an unknown one
    return text:sub(1, first - 1):gsub('"(: ?)$', '_"%1') .. text:sub(first)
  end
  local value = from and math.random(4) == 1 and text:sub(from, to) or VALUES[math.random(#VALUES)]
  return text:sub(1, first - 1) .. value .. text:sub(last + 1)
end

-- Replaces a few bytes, by a random one or by a few from elsewhere.
function mutations.bytes(text)
  local at, from = math.random(#text + 1), math.random(#text + 1)
  local piece = math.random(2) == 1 and string.char(math.random(0, 255))
    or text:sub(from, from + math.random(-1, 8))
  return text:sub(1, at - 1) .. piece .. text:sub(at + math.random(0, 2))
end

return mutations
