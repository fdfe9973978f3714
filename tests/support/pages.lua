-- The pages of the manual, taken apart so that specs can run their examples and follow their links.
local files = require "npp.files"

local pages = {}

function pages.paths()
  local paths = { "README.md" }
  for _, name in ipairs(files.list "docs") do
    paths[#paths + 1] = name:find "%.md$" and "docs/" .. name or nil
  end
  table.sort(paths)
  return paths
end

-- Returns a page's fenced blocks, each with its `language`, its `text` and the `line` of its
-- opening fence; and the prose around them.
function pages.read(path)
  local blocks, prose, open, number = {}, {}, nil, 0
  for line in io.lines(path, "L") do
    number = number + 1
    local language = line:match "^%s*```+%s*(%S*)" or line:match "^%s*~~~+%s*(%S*)"
    if open and language then
      blocks[#blocks + 1], open = open, nil
    elseif language then
      open = { path = path, line = number, language = language, text = "" }
    elseif open then
      open.text = open.text .. line
    else
      prose[#prose + 1] = line
    end
  end
  assert(not open, path .. " ends within a block")
  return blocks, table.concat(prose)
end

-- The Lua listings of a page of docs/, in order.
function pages.listings(page)
  local listings = {}
  for _, block in ipairs((pages.read("docs/" .. page))) do
    listings[#listings + 1] = block.language == "lua" and block.text or nil
  end
  return listings
end

-- The set of a page's anchors, as GitHub makes them of its headings.
function pages.anchors(path)
  local anchors = {}
  for heading in ("\n" .. select(2, pages.read(path))):gmatch "\n#+ ([^\n]*)" do
    anchors[heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-")] = true
  end
  return anchors
end

return pages
