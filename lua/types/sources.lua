---@meta npp.sources

---The text of every file that is compiled into the program, by chunk name, as in "@npp/ops.lua".
---@type table<string, string>
local sources = {}

return sources
