-- Files whose bytes a row holds, as `datasets` stores pictures and sounds in Parquet. They are
-- written to a cache, so that a data set need not hold them, and from there on are like any others.
local core = require "npp.core"
local files = require "npp.files"
local hub_settings = require "npp.hub.settings"

local embedded = {}

---A copy is compared before it is used again, so none needs to be synced to the disk.
---@param bytes string
---@return string path of a file that has them
function embedded.store(bytes)
  local name = ("%016x"):format(core.digest(bytes))
  local folder = ("%s/npplua/%s"):format(hub_settings.datasets_cache(), name:sub(1, 2))
  local path = ("%s/%s-%d"):format(folder, name, #bytes)
  if core.file_kind(path) and files.read(path) == bytes then
    return path
  end
  local _ <close> = files.mute(false) -- ranks may not share a disk
  files.make_directories(folder)
  files.write(path, bytes, { is_cache = true })
  return path
end

return embedded
