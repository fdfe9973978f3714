-- Where a data set's rows are: one spool of their values, and one of entries that say where each is
-- and what plans and checks need to know of it. A spool past a few MiB is a scratch file, so memory
-- does not grow with the rows. A subset has entries of its own over the same values.
local core = require "npp.core"
local files = require "npp.files"
local mix = require("npp.random").mix

local ENTRY = "<I4I4I4i8i8I4" -- tokens, longest piece, largest id, hash, offset, size
local ENTRY_BYTES = ENTRY:packsize()

---@class npp.Store
---@field count integer
---@field tokens integer
---@field private values npp.Spool
---@field private entries npp.Spool
local Store = { MEMORY = 8 << 20 }
Store.__index = Store

---@param parent? npp.Store the store that this one is to hold rows of, by `link`
---@return npp.Store
function Store.new(parent)
  local folder = files.scratch_folder()
  return setmetatable({
    count = 0,
    tokens = 0,
    values = parent and parent.values or core.spool(folder, Store.MEMORY),
    entries = core.spool(folder, Store.MEMORY),
  }, Store)
end

---@param row npp.Row plain and well formed
function Store:add(row)
  local length = #row.input_ids
  local largest, hash = core.survey_ids(row.input_ids, math.maxinteger, false)
  local largest_label, of_labels =
    core.survey_ids(row.labels or row.input_ids, math.maxinteger, true)
  largest, hash =
    math.min(math.max(largest or 0, largest_label or 0), 0xffffffff), mix(hash, of_labels)
  local longest = 0
  for _, piece in ipairs(row.seq_lengths or { length }) do
    longest, hash = math.max(longest, piece), mix(hash, piece)
  end
  self.entries:append(ENTRY:pack(length, longest, largest, hash, self.values:put(row)))
  self.count, self.tokens = self.count + 1, self.tokens + length
end

---@param parent npp.Store
---@param index integer
function Store:link(parent, index)
  local entry = parent.entries:read((index - 1) * ENTRY_BYTES, ENTRY_BYTES)
  self.entries:append(entry)
  self.count, self.tokens = self.count + 1, self.tokens + ENTRY:unpack(entry)
end

---@param index integer
---@return integer tokens
---@return integer longest_piece
---@return integer largest_id of the ids and the labels
---@return integer hash of the ids, the labels and the borders
---@return integer offset
---@return integer size
function Store:describe(index)
  core.check_interrupt()
  return ENTRY:unpack(self.entries:read((index - 1) * ENTRY_BYTES, ENTRY_BYTES))
end

---@param index integer
---@return npp.Row row a new table
function Store:row(index)
  local _, _, _, _, offset, size = self:describe(index)
  return self.values:get(offset, size)
end

---Gives the disk back at once, where the collector would take its time. Not for a subset.
function Store:discard()
  self.values:close()
  self.entries:close()
end

return Store
