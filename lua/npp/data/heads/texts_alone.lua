-- Rows that are a text for a tower to embed. It is cut to the model's length, and keeps its end.
local Base = require "npp.data.heads.base"
local cutting = require "npp.data.heads.cutting"

local Texts = { OPTIONS = {}, usual = { text = { "text", "caption", "sentence" } } }

---@param text string
---@return integer[] ids
---@return boolean is_cut
function Texts:ids(text)
  local given, limit = self.settings.max_length, self.settings.model_length
  local most = given and limit and math.min(given, limit) or given or limit
  local encoding, is_cut = cutting.truncate(self:encode(text), most)
  return encoding.ids, is_cut
end

---@param record table
---@return table[]
---@return boolean is_cut
function Texts:make(record)
  local ids, is_cut = self:ids(self:text(record, "text"))
  return { { input_ids = ids } }, is_cut
end

---@param row npp.Row
---@return string
function Texts:describe(row)
  return self:decode(row.input_ids)
end

return Base.extend(Texts)
