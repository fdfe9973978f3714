-- Replaces the model in a folder, and nothing else there, all at once or not at all.
--
--   FOLDER/.export/new/    the files being written
--   FOLDER/.export/names   their names, from the moment that they start to move
--   FOLDER/.export/old/    the files that they replace
--
-- config.json leaves first and comes last, so that no loader can take a mixture for a model.
local core = require "npp.core"
local errors = require "npp.errors"
local files = require "npp.files"
local scope = require "npp.scope"

local CONFIG = "config.json"

---@class npp.Staging
---@field path string where the new files go
---@field private folder string
---@field private root string
---@field private lock file*
---@field private made? string the folder, if it is new
local Staging = {}
Staging.__index = Staging

---@param names string[]
---@return string[] names
local function config_last(names)
  table.sort(names, function(a, b)
    return a ~= CONFIG and (b == CONFIG or a < b)
  end)
  return names
end

---Undoes a commit that did not finish, this process's or a killed one's, and clears the stage.
function Staging:clear()
  local folder, root, new = self.folder, self.root, self.path
  if core.file_kind(root .. "/names") and core.file_kind(new .. "/" .. CONFIG) then
    for name in files.read(root .. "/names"):gmatch "[^/]+" do
      if not core.file_kind(new .. "/" .. name) then
        files.rename(folder .. "/" .. name, new .. "/" .. name)
      end
    end
    for _, name in ipairs(config_last(files.list(root .. "/old"))) do
      files.rename(root .. "/old/" .. name, folder .. "/" .. name)
    end
  end
  for _, name in ipairs { "names", "new", "old" } do
    files.remove(root .. "/" .. name)
  end
end

---Hold it in a `<close>` variable.
---@param folder string made if need be
---@return npp.Staging
function Staging.open(folder)
  local root = folder .. "/.export"
  local self = setmetatable({ folder = folder, root = root, path = root .. "/new" }, Staging)
  self.made = not core.file_kind(folder) and folder or nil
  files.make_directories(root)
  local lock = errors.check(io.open(root .. "/lock", "ab"))
  self.lock = lock
  local _ <close> = scope.on_exit(function(problem)
    if problem then
      lock:close()
    end
  end)
  -- Some cluster file systems have no locks, which is no reason to lose a model.
  local has_locks, is_locked = pcall(core.try_lock, lock, root .. "/lock")
  if has_locks and not is_locked then
    errors.raise("another process is writing a model to %s", folder)
  end
  self:clear()
  files.make_directories(self.path)
  return self
end

---Moves the new files into the folder.
---@param is_stale fun(name: string): boolean which files go, beside those of the same names
function Staging:commit(is_stale)
  local folder, old = self.folder, self.root .. "/old"
  local names, leaving = config_last(files.list(self.path)), {}
  for _, name in ipairs(files.list(folder)) do
    local is_replaced = core.file_kind(self.path .. "/" .. name) ~= nil
    leaving[#leaving + 1] = (is_replaced or is_stale(name)) and name or nil
  end
  config_last(leaving)
  files.make_directories(old)
  files.write(self.root .. "/names", table.concat(names, "/"))
  for i = #leaving, 1, -1 do
    files.rename(folder .. "/" .. leaving[i], old .. "/" .. leaving[i])
  end
  for _, name in ipairs(names) do
    files.rename(self.path .. "/" .. name, folder .. "/" .. name)
  end
  errors.check(core.sync_path(folder))
end

function Staging:__close()
  local _ <close> = self.lock
  self:clear()
  files.remove(self.root)
  if self.made then
    os.remove(self.made) -- which fails unless it is empty
  end
end

return Staging
