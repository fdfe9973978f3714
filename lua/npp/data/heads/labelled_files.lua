-- What the rows of image and of audio classification share: a file, and a label as a text's.
local Base = require "npp.data.heads.base"
local Sequences = require "npp.data.heads.sequences"
local tables = require "npp.tables"

local Labelled = {
  OPTIONS = { label = { "string|table" } },
  usual = { label = { "label", "labels", "class", "category" } },
  label = Sequences.label,
  label_of = Sequences.label_of,
  label_set = Sequences.label_set,
  given_label = Sequences.given_label,
  describe_label = Sequences.describe_label,
}

---@param record table
---@return table[]
function Labelled:make(record)
  return { { labels = not self.settings.unlabelled and self:label(record) } }
end

---@param row npp.Row
---@return string
function Labelled:describe(row)
  return ("«%s»"):format(self:describe_label(row.labels))
end

---@param description table
---@return table class
return function(description)
  return Base.extend(tables.merge(Labelled, description))
end
