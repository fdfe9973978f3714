-- Records in plain text: each line, each paragraph, or the whole file, as the column "text".
local Stream = require "npp.data.formats.stream"
local files = require "npp.files"

local text = {}

---@param stream npp.DataStream
---@param settings npp.ReadSettings
---@param emit npp.EmitRecord
function text.read(stream, settings, emit)
  local unit, lines, first, size = settings.text_unit or settings.sample_by, {}, 0, 0
  local function flush()
    while #lines > 0 and not lines[#lines]:find "%S" do
      lines[#lines] = nil
    end
    if #lines > 0 then
      emit({ text = table.concat(lines, "\n") }, ("%s, line %d"):format(stream.path, first))
    end
    lines, size = {}, 0
  end
  for line in stream.take_line, stream do
    if line:find("\0", 1, true) then
      stream:fail(stream.line - 1, "a zero byte is no text; is the file damaged, or in UTF-16?")
    end
    line = files.without_mark(line) -- files that were joined have one each
    local is_blank = not line:find "%S"
    if #lines > 0 or not is_blank then
      first = #lines == 0 and stream.line - 1 or first
      lines[#lines + 1], size = line, size + #line + 1
    end
    if size > Stream.LARGEST_RECORD then
      stream:fail(first, "the %s is larger than %d MiB", unit, Stream.LARGEST_RECORD >> 20)
    elseif unit == "line" or unit == "paragraph" and is_blank then
      flush()
    end
  end
  flush()
end

return text
