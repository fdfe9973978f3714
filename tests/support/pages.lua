-- The examples in the docs, so that specs can run them.
local files = require "npp.files"

local pages = {}

-- The Lua listings of a page, in order.
function pages.listings(page)
  local listings = {}
  for code in files.read("docs/" .. page):gmatch "```lua\n(.-)```" do
    listings[#listings + 1] = code
  end
  return listings
end

return pages
