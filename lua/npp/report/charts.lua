-- Line and dot charts as inline SVG. Places are in per cent, so that a chart takes any width and
-- its labels keep their size.
local html = require "npp.report.html"

local charts = {}

---@class npp.AxisSettings
---@field ticks? integer about the most that it has
---@field whole? boolean whether they must be integers
---@field rounded? boolean whether it ends at ticks
---@field log_from? number the ratio of its ends from which it is logarithmic

---@class npp.Axis
---@field ticks { at: number, label: string }[]
---@field place fun(value: any): number from 0 to 100, of a number or a name

---@param low number
---@param high number
---@return npp.Axis
local function logarithmic(low, high)
  local from, to = math.log(low, 10), math.log(high, 10)
  local axis, stride = { ticks = {} }, math.ceil((to - from) / 5)
  function axis.place(value)
    return 100 * (math.log(value, 10) - from) / (to - from)
  end
  for power = math.floor(from), math.ceil(to), stride do
    for _, digit in ipairs(to - from < 2.5 and { 1, 3 } or { 1 }) do
      local value = digit * 10.0 ^ power
      if value > low * 0.999 and value < high * 1.001 then
        local label = math.abs(power) > 3 and ("%de%d"):format(digit, power) or html.number(value)
        table.insert(axis.ticks, { at = axis.place(value), label = label })
      end
    end
  end
  return axis
end

---@param value number
---@param step number between ticks
---@return string
local function tick_label(value, step)
  if step >= 1000 and math.abs(value) < 1e9 then
    local unit = step >= 1e6 and 1e6 or 1e3
    return value == 0 and "0" or ("%g%s"):format(value / unit, unit == 1e6 and "M" or "k")
  elseif step < 2e-4 and value ~= 0 and math.abs(value) < 0.01 then
    return (("%.5e"):format(value):gsub("%.?0*e%-0*", "e-"))
  end
  return (("%.6g"):format(value):gsub("e%+?(%-?)0*", "e%1"))
end

---@param low number
---@param high number
---@param settings npp.AxisSettings
---@return npp.Axis
function charts.axis(low, high, settings)
  if low > 0 and high / low >= (settings.log_from or math.huge) then
    return logarithmic(low, high)
  elseif high - low <= math.max(math.abs(high) * 1e-5, 1e-150) then
    local margin = settings.whole and 1 or math.abs(high) > 1e-150 and math.abs(high) / 10 or 1
    low, high = low - margin, high + margin
  end
  local rough = math.max((high - low) / (settings.ticks or 6), settings.whole and 1 or 0)
  local unit = 10.0 ^ math.floor(math.log(rough, 10))
  local step = unit
    * (rough <= unit and 1 or rough <= 2 * unit and 2 or rough <= 5 * unit and 5 or 10)
  if settings.rounded then
    low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
  end
  local axis = { ticks = {} }
  function axis.place(value)
    return 100 * (value - low) / (high - low)
  end
  for i = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) do
    table.insert(axis.ticks, { at = axis.place(i * step), label = tick_label(i * step, step) })
  end
  return axis
end

---@param axis npp.Axis
---@return string markup of its labels, below an svg element
function charts.labels(axis)
  local parts = {}
  for i, tick in ipairs(axis.ticks) do
    local anchor = tick.at < 2 and "start" or tick.at > 98 and "end" or "middle"
    local label = '<text x="%.2f%%" y="100%%" dy="16" text-anchor="%s">%s</text>'
    parts[i] = label:format(tick.at, anchor, html.text(tick.label))
  end
  return table.concat(parts)
end

---@class npp.Chart
---@field title string
---@field note? string
---@field wide? boolean
---@field has_legend? boolean

---@param chart npp.Chart
---@param x npp.Axis
---@param y npp.Axis
---@param marks string[]
---@param legend? string
---@return string
local function figure(chart, x, y, marks, legend)
  local grid = {}
  for i, tick in ipairs(y.ticks) do
    local line = '<line x2="100%%" y1="%.2f%%" y2="%.2f%%"/>'
      .. '<text x="-6" y="%.2f%%" dy="4" text-anchor="end">%s</text>'
    grid[i] = line:format(100 - tick.at, 100 - tick.at, 100 - tick.at, tick.label)
  end
  local frame = '<figure%s><figcaption>%s <span>%s</span></figcaption><div class="plot">'
    .. '<svg width="100%%" height="%d" role="img" aria-label="%s">%s%s\n%s</svg></div>%s</figure>\n'
  local title = html.text(chart.title)
  return frame:format(
    chart.wide and ' class="wide"' or "",
    title,
    html.text(chart.note or ""),
    chart.wide and 240 or 140,
    title,
    table.concat(grid),
    charts.labels(x),
    table.concat(marks, "\n"),
    legend or ""
  )
end

---@class npp.Line
---@field name string
---@field colour integer
---@field curve npp.Curve
---@field has_band? boolean whether to shade each point's range

local DOT = '<circle cx="%.2f%%" cy="%.2f%%" r="%d"><title>%s</title></circle>'

---@param line npp.Line
---@param x npp.Axis
---@param y npp.Axis
---@param few integer with no more points than this, each gets a dot
---@return string
local function draw(line, x, y, few)
  local points, path, upper, lower, marks = line.curve.points, {}, {}, {}, {}
  local function at(point, field)
    return ("%.0f %.0f"):format(20 * x.place(point.step), 1000 - 10 * y.place(point[field]))
  end
  for i, point in ipairs(points) do
    local joins = i > 1 and points[i - 1].value
    if point.value then
      path[#path + 1] = (joins and "L" or "M") .. at(point, "value")
      if line.has_band and line.curve.width > 1 then
        upper[#upper + 1] = at(point, "high")
        table.insert(lower, 1, at(point, "low"))
      end
      local is_alone = not joins and not (points[i + 1] and points[i + 1].value)
      if line.colour > 0 and (is_alone or #points <= few) then
        local tip = ("%s, step %.0f: %s"):format(line.name, point.step, html.number(point.value))
        local place = 100 - y.place(point.value)
        marks[#marks + 1] = DOT:format(x.place(point.step), place, 3, html.text(tip))
      end
    end
    if point.gap and line.colour > 0 and (joins or i == 1) then
      local place = x.place(point.gap)
      marks[#marks + 1] = ('<line class="gap" x1="%.2f%%" x2="%.2f%%" y2="100%%"/>'):format(
        place,
        place
      )
    end
  end
  local band = #upper > 0
    and ('<path class="band" d="M%s %sZ"/>'):format(
      table.concat(upper, " "),
      table.concat(lower, " ")
    )
  local group = '<g class="c%d"><svg viewBox="0 0 2000 1000" preserveAspectRatio="none">%s'
    .. '<path d="%s"><title>%s</title></path></svg>%s</g>'
  local name = html.text(line.name)
  return group:format(line.colour, band or "", table.concat(path), name, table.concat(marks))
end

---Values over steps. The first line is drawn on top.
---@param chart npp.Chart
---@param lines npp.Line[]
---@param log_from? number see `axis`
---@return string
function charts.lines(chart, lines, log_from)
  local last, low, high, entries = 1, math.huge, -math.huge, {}
  for _, line in ipairs(lines) do
    for _, point in ipairs(line.curve.points) do
      last = math.max(last, point.step + (line.curve.width - 1) / 2, point.gap or 0)
      low = math.min(low, line.has_band and point.low or point.value or low)
      high = math.max(high, line.has_band and point.high or point.value or high)
    end
    entries[#entries + 1] = line.colour > 0 and line or nil
  end
  if low > high then
    low, high = 0, 1
  end
  local x = charts.axis(0, last, { whole = true })
  local y, marks = charts.axis(low, high, { rounded = true, log_from = log_from }), {}
  for i = #lines, 1, -1 do
    marks[#marks + 1] = draw(lines[i], x, y, #lines > 2 and 5 or 30)
  end
  entries[#entries + 1] = #entries < #lines and { name = "others", colour = 0 } or nil
  return figure(chart, x, y, marks, chart.has_legend and html.legend(entries) or nil)
end

---@alias npp.Dot { x: number|string, y: number, colour: integer, name: string }

---@param dots npp.Dot[]
---@param field "x"|"y"
---@param log_from number
---@return npp.Axis
local function axis_of(dots, field, log_from)
  local low, high, whole, names, places = math.huge, -math.huge, true, {}, {}
  for _, dot in ipairs(dots) do
    local value = dot[field]
    if type(value) == "number" then
      low, high = math.min(low, value), math.max(high, value)
      whole = whole and math.type(value) == "integer"
    elseif not places[value] then
      names[#names + 1], places[value] = value, 0
    end
  end
  if #names == 0 then
    return charts.axis(low, high, { whole = whole, rounded = true, log_from = log_from })
  end
  table.sort(names)
  local ticks = {}
  for i, name in ipairs(names) do
    local room, text = 36 // #names, html.valid(name:sub(1, 100))
    places[name] = 100 * (i - 0.5) / #names
    text = utf8.len(text) > room and text:sub(1, utf8.offset(text, room + 1) - 1) .. "…" or text
    ticks[i] = room > 1 and { at = places[name], label = text } or nil
  end
  return {
    ticks = ticks,
    place = function(name)
      return places[name]
    end,
  }
end

---@param chart npp.Chart
---@param dots npp.Dot[] at least one; every x is a finite number, or else every x is a name
---@return string
function charts.dots(chart, dots)
  local x, y, marks = axis_of(dots, "x", 20), axis_of(dots, "y", 50), {}
  local place = x.place
  function x.place(value) -- clear of the other axis's labels
    return 4 + 0.92 * place(value)
  end
  for _, tick in ipairs(x.ticks) do
    tick.at = 4 + 0.92 * tick.at
  end
  for i = #dots, 1, -1 do
    local dot = dots[i]
    local circle = DOT:format(x.place(dot.x), 100 - y.place(dot.y), 4, html.text(dot.name))
    marks[#marks + 1] = ('<g class="c%d">%s</g>'):format(dot.colour, circle)
  end
  return figure(chart, x, y, marks)
end

---@param figures string[]
---@return string? markup nil if there are none
function charts.grid(figures)
  return figures[1] and ('<div class="charts">%s</div>'):format(table.concat(figures))
end

return charts
