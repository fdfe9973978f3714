-- A row as text, with what the model learns to predict marked.
local rows = require "npp.data.rows"
local screen = require "npp.screen"

local show = {}

local PLAIN, COLOURED = { "«", "»" }, { "\27[32m«", "»\27[0m" }

---@param ids integer[]
---@param count integer
---@param tokenizer npp.Tokenizer?
---@return string text of the first `count`
local function decode(ids, count, tokenizer)
  ids = table.move(ids, 1, count, 1, {})
  return tokenizer and tokenizer:decode(ids) or table.concat(ids, " ")
end

---@param piece npp.Row
---@param tokenizer npp.Tokenizer?
---@param marks string[]
---@return string
local function render(piece, tokenizer, marks)
  local ids, targets, is_target = piece.input_ids, rows.targets(piece), {}
  for _, token in ipairs(targets) do
    is_target[token + 1] = true
  end
  local whole, shown, taken = decode(ids, #ids, tokenizer), {}, 0
  for token = 1, #ids do
    if is_target[token] ~= is_target[token + 1] or token == #ids then
      -- A run decoded alone may lose a space, or end within a character, so the whole is cut.
      local start, stop = decode(ids, token, tokenizer), taken
      while stop < #start and start:byte(stop + 1) == whole:byte(stop + 1) do
        stop = stop + 1
      end
      while stop > taken and (whole:byte(stop + 1) or 0) & 0xc0 == 0x80 do
        stop = stop - 1
      end
      stop = stop + (not tokenizer and not is_target[token] and 1 or 0)
      local run = screen.printable(whole:sub(taken + 1, stop))
      shown[#shown + 1], taken = is_target[token] and marks[1] .. run .. marks[2] or run, stop
    end
  end
  local heading = ("%s: %d tokens, %d targets\n"):format(piece.place, #ids, #targets)
  return screen.printable(heading) .. table.concat(shown)
end

---@param row npp.Row
---@param tokenizer npp.Tokenizer? without one, the ids are shown
---@param is_coloured boolean
---@return string
function show.row(row, tokenizer, is_coloured)
  local texts = {}
  for i, piece in ipairs(rows.pieces(row)) do
    texts[i] = render(piece, tokenizer, is_coloured and COLOURED or PLAIN)
  end
  return table.concat(texts, "\n\n")
end

---@param text string with its targets between « and »
---@param is_coloured boolean
---@return string
function show.coloured(text, is_coloured)
  return is_coloured and text:gsub("«(.-)»", COLOURED[1] .. "%1" .. COLOURED[2]) or text
end

return show
