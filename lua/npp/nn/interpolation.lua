-- torch's bilinear and bicubic `interpolate`, as a matrix: resizing a grid is a product with it.
local core = require "npp.core"

local interpolation = {}

local A = -0.75 -- torch's cubic

---@type table<string, { reach: integer, weight: fun(distance: number): number }>
local FILTERS = {
  bilinear = {
    reach = 1,
    weight = function(d)
      return 1 - d
    end,
  },
  bicubic = {
    reach = 2,
    weight = function(d)
      return d <= 1 and ((A + 2) * d - (A + 3)) * d * d + 1 or A * (((d - 5) * d + 8) * d - 4)
    end,
  },
}

---@class npp.Resizing
---@field mode "bilinear"|"bicubic"
---@field align_corners? boolean

---@param from integer
---@param to integer
---@param how npp.Resizing
---@return table<integer, number>[] weights of each new point, by the old ones, from 0
local function along(from, to, how)
  local filter, lines = FILTERS[how.mode], {}
  for i = 0, to - 1 do
    local at = how.align_corners and i * (from - 1) / math.max(to - 1, 1)
      or (i + 0.5) * from / to - 0.5
    local line = {}
    for j = math.floor(at) - filter.reach + 1, math.floor(at) + filter.reach do
      local edge = math.max(0, math.min(j, from - 1))
      line[edge] = (line[edge] or 0) + filter.weight(math.abs(at - j))
    end
    lines[i + 1] = line
  end
  return lines
end

---@param from integer[] the height and the width
---@param to integer[]
---@param how npp.Resizing
---@param kept integer items that come before the points on both sides, and stay as they are
---@return string f32 [kept + the new points, kept + the old ones]
function interpolation.matrix(from, to, how, kept)
  local row, pieces = {}, {}
  local function add(weights)
    for i = 1, kept + from[1] * from[2] do
      row[i] = weights[i] or 0
    end
    pieces[#pieces + 1] = core.pack("f32", row)
  end
  for i = 1, kept do
    add { [i] = 1 }
  end
  local columns = along(from[2], to[2], how)
  for _, down in ipairs(along(from[1], to[1], how)) do
    core.check_interrupt()
    for _, across in ipairs(columns) do
      local weights = {}
      for y, first in pairs(down) do
        for x, second in pairs(across) do
          weights[kept + y * from[2] + x + 1] = first * second
        end
      end
      add(weights)
    end
  end
  return table.concat(pieces)
end

return interpolation
