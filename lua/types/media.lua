---@meta
-- The functions of "npp.core" that src/bind/media.c adds. Their errors do not name the file.
-- luacheck: ignore 241

---@class npp.core
local core = {}

---Reads the whole file. The size is that of the upright picture.
---@param path string
---@return { height: integer, width: integer, work_bytes: integer, checksum: integer }
function core.check_image(path) end

---Reads the whole file.
---@param path string
---@return { rate: integer, channels: integer, frames: integer, checksum: integer }
function core.check_sound(path) end

---@param font string a path
---@param text string
---@return integer height
---@return integer width
function core.measure_text(font, text) end

---@class npp.core.MediaJob
---@field wait fun(self): string the bytes of f32 elements
---@field is_done fun(self): boolean
---@field close fun(self)

---@param recipe table as in src/media/recipe.h
---@param in_background? boolean
---@return npp.core.MediaJob
function core.media_job(recipe, in_background) end

---@return integer count the most that decode at once
function core.media_threads() end
