-- Collects what a template writes, and notes which parts of it were written for what.
local limits = require "npp.jinja.limits"

---@class npp.jinja.Span
---@field first integer bytes of the output, as string.sub takes them
---@field last integer
---@field subject? npp.jinja.Dict what a loop was on; absent for a `generation` block
---@field text? string of a span that was written into a string, and so has no sure place yet

---What the outputs of one rendering share.
---@class npp.jinja.Rendering
---@field spans npp.jinja.Span[] in the order of their ends
---@field is_subject fun(value: any): boolean
---@field turn? { subject?: npp.jinja.Dict } the innermost round of a loop that may find a subject
---@field calls integer macros that are running
---@field output npp.jinja.Output the innermost

---@class npp.jinja.Output
---@field rendering npp.jinja.Rendering
---@field position integer bytes so far, with those of the outputs around it
---@field is_inner? boolean
---@field [integer] string
local Output = {}
Output.__index = Output

---@param is_subject fun(value: any): boolean
---@return npp.jinja.Output
function Output.new(is_subject)
  local rendering = { spans = {}, is_subject = is_subject, calls = 0 }
  rendering.output = setmetatable({ rendering = rendering, position = 0 }, Output)
  return rendering.output
end

---@param text string
function Output:write(text)
  self[#self + 1], self.position = text, self.position + #text
  limits.text(self.position > limits.TEXT_BYTES and self.position or #text)
end

---Runs statements for their text, as a macro or a `set` block does.
---@param body npp.jinja.Statement
---@param scope npp.jinja.Scope
---@return string
function Output:capture(body, scope)
  local rendering = self.rendering
  local outer = rendering.output
  local inner = { rendering = rendering, position = outer.position, is_inner = true }
  rendering.output = setmetatable(inner, Output)
  body(scope, inner)
  rendering.output = outer
  return table.concat(inner)
end

---Notes what has been written since `position` and `#self` had these values.
---@param position integer
---@param count integer
---@param subject? npp.jinja.Dict
function Output:note(position, count, subject)
  if self.position > position then
    local span = { first = position + 1, last = self.position, subject = subject }
    limits.spend(4)
    if self.is_inner then
      limits.text(self.position - position)
      span.text = table.concat(self, "", count + 1)
    end
    table.insert(self.rendering.spans, span)
  end
end

---@return string text
---@return npp.jinja.Span[] spans without those whose text never reached the output
function Output:finish()
  local text, spans = table.concat(self), {}
  for _, span in ipairs(self.rendering.spans) do
    ---@type integer?, integer?
    local first, last = span.first, span.last
    if span.text and text:sub(span.first, span.last) ~= span.text then
      limits.spend((#text // 32) * (#span.text // 256 + 1))
      local before = spans[#spans]
      first, last =
        text:find(span.text, math.max(span.first, before and before.last + 1 or 1), true)
    end
    spans[#spans + 1] = first and { first = first, last = last, subject = span.subject }
  end
  return text, spans
end

return Output
