-- Rows for a masked LM that sees a picture.
local MaskedText = require "npp.data.heads.masked_text"
local tables = require "npp.tables"

local usual = { text = { "text", "caption", "sentence" } }

return require "npp.data.heads.with_picture"(
  tables.merge(MaskedText, { usual = tables.merge(MaskedText.usual, usual) })
)
