-- Changes that keep JSON well formed, so that they reach what reads its values.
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

-- Replaces a value, by an odd one or by another of the text. Gives nil if it finds none.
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

return mutations
