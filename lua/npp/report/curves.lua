-- Reads a log into curves of bounded size. Neighbouring steps share a point, which keeps their
-- least and greatest value, so that no spike is lost.
local core = require "npp.core"
local json = require "npp.json"

---@class npp.Point
---@field step number the mean of its steps
---@field value? number the mean of its finite values
---@field low? number
---@field high? number
---@field gap? number a step of it whose value was not finite

---@class npp.Curve
---@field points npp.Point[]
---@field last number the latest value
---@field gaps integer how many values were not finite
---@field width integer steps in a full point

---@class npp.Curves
---@field by_name table<string, npp.Curve>
---@field step integer the last
---@field tokens number
---@field seconds number

local curves = {}

local MOST_CURVES = 48
local NOT_PLOTTED = { step = true, time = true, epoch = true, tokens = true, seconds = true }
local NULLS = { keep_nulls = true }

---@param point table
---@param other table
local function absorb(point, other)
  point.count, point.steps = point.count + other.count, point.steps + other.steps
  point.finite, point.sum = point.finite + other.finite, point.sum + other.sum
  point.low = math.min(point.low, other.low)
  point.high = math.max(point.high, other.high)
  point.gap = point.gap or other.gap
end

---@param curve table
local function halve(curve)
  local points = {}
  for i = 1, #curve.points, 2 do
    absorb(curve.points[i], curve.points[i + 1])
    points[#points + 1] = curve.points[i]
  end
  curve.points, curve.width = points, 2 * curve.width
end

---@param curve table whose points are still sums
---@param step number
---@param value number
---@param most integer points; even
local function add(curve, step, value, most)
  local point = curve.points[#curve.points]
  if not point or point.count == curve.width then
    if #curve.points == most then
      halve(curve)
    end
    point = { count = 0, steps = 0, finite = 0, sum = 0.0, low = math.huge, high = -math.huge }
    table.insert(curve.points, point)
  end
  point.count, point.steps, curve.last = point.count + 1, point.steps + step, value
  if value < 1e150 and value > -1e150 then -- past that, the axes' arithmetic could overflow
    point.finite, point.sum = point.finite + 1, point.sum + value
    point.low = value < point.low and value or point.low
    point.high = value > point.high and value or point.high
  else
    point.gap, curve.gaps = point.gap or step, curve.gaps + 1
  end
end

local USUAL_LINE = 200 -- bytes

---@param file file*
---@param count integer
---@return fun(): string? lines about that many, from all over the file
local function sampled_lines(file, count)
  local size, taken = file:seek "end", 0
  file:seek "set"
  if size <= 2 * count * USUAL_LINE then
    return file:lines()
  end
  return function()
    taken = taken + 1
    if taken > 1 and taken <= count then
      file:seek("set", (size - 5 * USUAL_LINE) * (taken - 1) // (count - 1))
      local _ = file:read "l" -- the rest of a line
    end
    return file:read "l"
  end
end

---A missing file has no curves, and a damaged line, such as a killed run's last, is passed over.
---@param path string
---@param most integer points in a curve; even
---@param samples? integer read only about so many lines; `tokens` and `seconds` are then theirs
---@return npp.Curves
function curves.read(path, most, samples)
  local found, count = { by_name = {}, step = 0, tokens = 0, seconds = 0 }, 0
  local file <close> = core.file_kind(path) == "file" and io.open(path, "rb") or nil
  local function note(name, step, value)
    if not found.by_name[name] and count < MOST_CURVES then
      found.by_name[name], count = { points = {}, gaps = 0, width = 1 }, count + 1
    end
    if found.by_name[name] then
      add(found.by_name[name], step, value, most)
    end
  end
  if not file then
    return found
  end
  for line in samples and sampled_lines(file, samples) or file:lines() do
    local ok, figures = pcall(json.decode, line, path, NULLS)
    local step = ok and type(figures) == "table" and figures.step
    if math.type(step) == "integer" and step >= found.step then
      found.step = step
      for name, value in pairs(figures) do
        value = value == json.null and 0 / 0 or value
        if type(value) == "number" and not NOT_PLOTTED[name] then
          note(tostring(name), step, value)
        end
      end
      if math.type(figures.tokens) and math.type(figures.seconds) and figures.seconds > 0 then
        found.tokens, found.seconds = found.tokens + figures.tokens, found.seconds + figures.seconds
        note("tokens/s", step, figures.tokens / figures.seconds)
      end
    end
  end
  for _, curve in pairs(found.by_name) do
    for i, sums in ipairs(curve.points) do
      local point = { step = sums.steps / sums.count, gap = sums.gap }
      if sums.finite > 0 then
        point.value, point.low, point.high = sums.sum / sums.finite, sums.low, sums.high
      end
      curve.points[i] = point
    end
  end
  return found
end

return curves
