-- What a template may use up, and the place that errors name. A template is untrusted data, so all
-- work that it can cause is charged here, in proportion to its time and memory.
local core = require "npp.core"
local errors = require "npp.errors"

local limits = {
  SOURCE_BYTES = 1 << 20,
  TEXT_BYTES = 16 << 20, -- of the output, and of any one string
  NAME_BYTES = 256,
  DEPTH = 200, -- of syntax, and of values
  CALL_DEPTH = 64,
  RANGE = 100000,
  STEPS = 4000000,
}

local BYTES_PER_STEP, STEPS_PER_POLL = 64, 1 << 16

-- A template calls no code of a script's, so one is read or rendered at a time.
local name, line, steps, next_poll = "", nil, 0, 0

---@param template_name string
function limits.start(template_name)
  name, line, steps, next_poll = template_name, nil, 0, STEPS_PER_POLL
end

---@param format string
---@param ... any
---@return any never so that it can end an `or`
function limits.fail(format, ...)
  return errors.raise("%s%s: " .. format, name, line and ", line " .. line or "", ...)
end

---@param count number
---@param at? integer the line that the work is for, if it is a new one
local function spend(count, at)
  steps, line = steps + count, at or line
  if steps > next_poll then
    if steps > limits.STEPS then
      limits.fail("the template takes more than %d steps", limits.STEPS)
    end
    next_poll = math.min(steps + STEPS_PER_POLL, limits.STEPS)
    core.check_interrupt()
  end
end
limits.spend = spend

---Call it before making a string of this size, or reading through one.
---@param bytes number
function limits.text(bytes)
  if bytes > limits.TEXT_BYTES then
    limits.fail("the text is longer than %d MiB", limits.TEXT_BYTES >> 20)
  end
  spend(bytes // BYTES_PER_STEP)
end

---@param parts string[]
---@param separator? string
---@return string
function limits.join(parts, separator)
  local bytes = separator and #separator * #parts or 0
  for i = 1, #parts do
    bytes = bytes + #parts[i]
  end
  limits.text(bytes)
  return table.concat(parts, separator)
end

---@param depth integer
---@return integer deeper
function limits.descend(depth)
  if depth >= limits.DEPTH then
    limits.fail("nested deeper than %d levels", limits.DEPTH)
  end
  return depth + 1
end

return limits
