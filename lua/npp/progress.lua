-- A progress bar on stderr. In a pipe or a log it is a plain line now and then.
local core = require "npp.core"
local format = require "npp.format"
local ranks = require "npp.ranks"
local screen = require "npp.screen"

local BAR_WIDTH = 20
local TERMINAL_PERIOD, LOG_PERIOD = 0.1, 10 -- seconds between drawings

---@class npp.Progress
---@field private label string
---@field private total number
---@field private first number
---@field private started number
---@field private drawn_at number
---@field private line? string the latest text
---@field private drawn? string the text on the screen
local Progress = {}
Progress.__index = Progress

---Hold it in a `<close>` variable, so that an error starts on a line of its own.
---@param label string
---@param total number
---@param first? number how much was done before, as in a resumed download
---@return npp.Progress
function Progress.new(label, total, first)
  local now = core.clock()
  local bar = { label = label, total = total, first = first or 0, started = now, drawn_at = now }
  return setmetatable(bar, Progress)
end

---@private
function Progress:draw()
  local line = screen.printable(self.line)
  local width, bare = screen.width(2), line:gsub(" %[[= ]*%]", "", 1)
  if width then
    io.stderr:write("\r", #line < width and line or bare:sub(1, width - 1), "\27[K")
  else
    io.stderr:write(bare, "\n")
  end
  self.drawn, self.drawn_at = self.line, core.clock()
end

---@param done number
---@param detail? string shown beside the bar
function Progress:update(done, detail)
  local now, share = core.clock(), self.total > 0 and math.min(done / self.total, 1) or 1
  local filled = math.floor(share * BAR_WIDTH)
  local bar = ("="):rep(filled) .. (" "):rep(BAR_WIDTH - filled)
  self.line = ("%s %3.0f%% [%s]"):format(self.label, 100 * share, bar)
    .. (detail and " " .. detail or "")
  if done >= self.total then
    self.line = self.line .. ", took " .. format.duration(now - self.started)
  elseif done > self.first then
    local left = (now - self.started) * (self.total - done) / (done - self.first)
    self.line = self.line .. ", " .. format.duration(left) .. " left"
  end
  local period = screen.width(2) and TERMINAL_PERIOD or LOG_PERIOD
  if ranks.rank == 0 and now - self.drawn_at >= period then
    self:draw()
  end
end

---Reckons the time that is left from now on, as after a pause.
---@param done number
function Progress:restart(done)
  self.first, self.started = done, core.clock()
end

---Ends the bar's line. Work that was too quick to be drawn leaves nothing.
function Progress:close()
  if self.drawn and self.drawn ~= self.line then
    self:draw()
  end
  if self.drawn and screen.width(2) then
    io.stderr:write "\n"
  end
  self.drawn = nil
end
Progress.__close = Progress.close

return Progress
