-- Keeps other processes out of the folder that a run or a sweep writes, by a lock on its ".lock".
local core = require "npp.core"
local errors = require "npp.errors"

local held = {} ---@type table<string, true> the real paths of this process's folders

---@class npp.FolderLock
---@field private file file*
---@field private key string
local FolderLock = {}
FolderLock.__index = FolderLock

---Hold it in a `<close>` variable.
---@param folder string one that exists
---@return npp.FolderLock? lock nil if a run has it
---@return string? problem why it keeps nobody out: some cluster file systems have no locks
function FolderLock.take(folder)
  local file = errors.check(io.open(folder .. "/.lock", "a"))
  local can_lock, locked = pcall(core.try_lock, file, folder)
  if not locked then
    file:close()
    return nil
  end
  local key = core.real_path(folder) or folder
  held[key] = true
  return setmetatable({ file = file, key = key }, FolderLock),
    not can_lock and tostring(locked) or nil
end

---Raises if another process's run has the folder. It leaves no file behind.
---@param folder string
function FolderLock.check(folder)
  if core.file_kind(folder .. "/.lock") and not held[core.real_path(folder)] then
    local _ <close> = FolderLock.take(folder)
      or errors.raise("another run is writing to %s; choose another folder", folder)
  end
end

function FolderLock:__close()
  held[self.key] = nil
  self.file:close()
end

return FolderLock
