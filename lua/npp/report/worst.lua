-- The rows with the highest loss. Each epoch starts a new list, so that a row is judged by its
-- latest visit. The lists are plain data for checkpoints, and hold none of the rows' text.
local html = require "npp.report.html"
local rows = require "npp.data.rows"

---@class npp.WorstRow: npp.RowLoss
---@field place string
---@field step integer
---@field mean number the loss of that step
---@field text? string

---@class npp.WorstRows
---@field epoch integer
---@field current npp.WorstRow[] worst first
---@field earlier npp.WorstRow[] of the epoch before, less those that have been seen again

local worst = {}

local SHOWN, KEPT = 20, 40

---@param a npp.RowLoss
---@param b npp.RowLoss
---@return boolean
local function is_worse(a, b)
  return a.loss > b.loss or a.loss ~= a.loss and b.loss == b.loss
end

---@param list npp.WorstRow[]
---@param row npp.WorstRow
---@param most integer
local function insert(list, row, most)
  local at = #list + 1
  while at > 1 and is_worse(row, list[at - 1]) do
    at = at - 1
  end
  table.insert(list, at, row)
  list[most + 1] = nil
end

---@param lists npp.WorstRows?
---@param losses npp.RowLoss[] of one step
---@param step { epoch: integer, number: integer, loss: number }
---@return npp.WorstRows
function worst.add(lists, losses, step)
  if not lists or lists.epoch ~= step.epoch then
    lists = { epoch = step.epoch, current = {}, earlier = lists and lists.current or {} }
  end
  local seen = {}
  for _, loss in ipairs(losses) do
    local place = html.valid(loss.place or "") -- with none, it is no row of the data
    seen[place] = true
    if loss.place and (#lists.current < KEPT or is_worse(loss, lists.current[KEPT])) then
      local row = { place = place, row = loss.row, loss = loss.loss, tokens = loss.tokens }
      row.step, row.mean = step.number, step.loss
      insert(lists.current, row, KEPT)
    end
  end
  for i = #lists.earlier, 1, -1 do
    if seen[lists.earlier[i].place] then
      table.remove(lists.earlier, i)
    end
  end
  return lists
end

---@param row npp.Row?
---@param place string
---@param tokenizer npp.Tokenizer?
---@return string? text of the row, or of its piece that has this place
local function text_of(row, place, tokenizer)
  local is_it = row and row.place and html.valid(row.place) == place
  local ids = row and is_it and (row.input_ids or row.chosen_input_ids) or nil
  for _, piece in ipairs(row and row.seq_lengths and rows.pieces(row) or {}) do
    ids = piece.place and html.valid(piece.place) == place and piece.input_ids or ids
  end
  ids = ids and type(ids[1]) == "table" and ids[1] or ids -- the first of its choices
  if ids then
    local ok, text = pcall(function()
      return assert(tokenizer):decode(ids) -- the model may have ids that the tokenizer lacks
    end)
    return ok and text or table.concat(ids, " ")
  end
end

---@param lists npp.WorstRows?
---@param batch_of fun(step: integer): npp.Row[]
---@param tokenizer npp.Tokenizer?
---@return npp.WorstRow[] rows with their text, worst first
function worst.list(lists, batch_of, tokenizer)
  local shown = {}
  for _, list in ipairs(lists and { lists.current, lists.earlier } or {}) do
    for _, row in ipairs(list) do
      insert(shown, row, SHOWN)
    end
  end
  for i, row in ipairs(shown) do
    local text = text_of(batch_of(row.step)[row.row], row.place, tokenizer)
    shown[i] = setmetatable({ text = text }, { __index = row })
  end
  return shown
end

return worst
