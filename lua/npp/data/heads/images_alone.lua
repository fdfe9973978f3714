-- Rows that are a picture and nothing else, as for masked-image modelling.
local Base = require "npp.data.heads.base"

return Base.extend {
  OPTIONS = {},
  usual = {},
  media = { image = "image" },
  make = function()
    return { {} }
  end,
  describe = function()
    return ""
  end,
}
