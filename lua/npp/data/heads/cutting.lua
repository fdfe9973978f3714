-- Cuts an encoded text, or a pair, and keeps the special tokens around it.
local errors = require "npp.errors"

---@class npp.Encoding: npp.TokenDetails
---@field ids integer[]
---@field bbox? integer[][] each token's box on its page
---@field words? integer[] each token's word, from 1; 0 for none
---@field origins? integer[] each token's place before the cut, from 0

local cutting = {}

---@param encoding npp.Encoding
---@return integer[] counts of the tokens of the text, of its pair, and at 0 of those around them
local function count(encoding)
  local counts = { [0] = 0, 0, 0 }
  for _, part in ipairs(encoding.parts) do
    counts[part] = counts[part] + 1
  end
  return counts
end

---@param encoding npp.Encoding
---@param ranges integer[][] of the text and of its pair: the first and last tokens to keep
---@return npp.Encoding
local function keep(encoding, ranges)
  local kept, seen, length = {}, { [0] = 0, 0, 0 }, 0
  for name in pairs(encoding) do
    kept[name] = {}
  end
  for token, part in ipairs(encoding.parts) do
    local range = ranges[part]
    seen[part] = seen[part] + 1
    if not range or seen[part] >= range[1] and seen[part] <= range[2] then
      length = length + 1
      for name, list in pairs(encoding) do
        kept[name][length] = list[token]
      end
    end
  end
  return kept
end

---transformers' "longest_first".
---@param encoding npp.Encoding
---@param most integer?
---@return npp.Encoding
---@return boolean is_cut
function cutting.truncate(encoding, most)
  if not most or #encoding.ids <= most then
    return encoding, false
  end
  local counts = count(encoding)
  local room, shorter = most - counts[0], counts[1] > counts[2] and 2 or 1
  if room < (counts[shorter] > 0 and 2 or 1) then
    errors.raise("max_length is %d, which leaves no room beside %d special tokens", most, counts[0])
  end
  local length = math.min(counts[shorter], room // 2)
  return keep(encoding, { [shorter] = { 1, length }, [3 - shorter] = { 1, room - length } }), true
end

---Windows over the text or over its pair, each of which has all the other tokens.
---@param encoding npp.Encoding
---@param part 1|2
---@param most integer?
---@param stride integer how many tokens a window shares with the next
---@return npp.Encoding[]
function cutting.windows(encoding, part, most, stride)
  if not most or #encoding.ids <= most then
    return { encoding }
  end
  local length = count(encoding)[part]
  local room, windows = most - (#encoding.ids - length), {}
  if room <= stride then
    local text = "max_length is %d, which leaves room for %d tokens of the %s, and the stride is %d"
    errors.raise(text, most, math.max(room, 0), part == 1 and "text" or "context", stride)
  end
  for first = 1, length - stride, room - stride do
    windows[#windows + 1] = keep(encoding, { [part] = { first, first + room - 1 } })
  end
  return windows
end

return cutting
