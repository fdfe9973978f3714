-- Where words stand on a page: a box is left, top, right and bottom, in whole numbers.
local errors = require "npp.errors"

local boxes = {}

---@param given any
---@param count integer how many boxes there must be
---@param limit integer above every coordinate
---@param label string of the row
---@param name string of the field
---@return integer[][]
function boxes.read(given, count, limit, label, name)
  if type(given) ~= "table" or #given ~= count then
    local found = type(given) == "table" and #given or errors.show(given)
    errors.raise("%s: '%s' must be a list of %d boxes, not %s", label, name, count, found)
  end
  local list = {}
  for i = 1, count do
    local written, box = type(given[i]) == "table" and #given[i] == 4 and given[i] or {}, {}
    for side = 1, 4 do
      box[side] = math.type(written[side]) and math.tointeger(written[side])
      if not box[side] or box[side] < 0 or box[side] >= limit then
        local text = "%s: box %d of '%s' must be 4 integers from 0 to %d; scale the page to fit"
        errors.raise(text, label, i, name, limit - 1)
      end
    end
    if box[3] < box[1] or box[4] < box[2] then
      local text = "%s: box %d of '%s' is [%s], which is not left, top, right and bottom"
      errors.raise(text, label, i, name, table.concat(box, ", "))
    end
    list[i] = box
  end
  return list
end

return boxes
