-- Records in Parquet, which libduckdb turns into JSON.
local core = require "npp.core"
local decode = require("npp.data.formats.json").decode
local errors = require "npp.errors"

local parquet = {}

---@param path string
---@param emit npp.EmitRecord
function parquet.read(path, emit)
  local library = (os.getenv "NPP_DUCKDB" or ""):match ".+" or "libduckdb.so"
  -- DuckDB would take some names for URLs or for patterns.
  local pattern = (path:find "^/" and path or "./" .. path):gsub("[[*?]", "[%0]")
  local opened, problem = core.open_parquet(library, pattern)
  local file <close> = errors.check(opened, ("%s: %s"):format(path, problem))
  for number = 1, math.maxinteger do
    local place, record = ("%s, row %d"):format(path, number), nil
    local text, failure = file:read()
    if text == "" then
      break
    elseif text then
      record, failure = decode(text)
    end
    for _, value in pairs(record or errors.raise("%s: %s", place, failure)) do
      if type(value) == "table" and type(value.bytes) == "string" then -- an embedded file
        value.bytes = core.unescape_blob(value.bytes)
      end
    end
    emit(record, place)
  end
end

return parquet
