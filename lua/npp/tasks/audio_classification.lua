-- A recording has one class, any number of classes, or values to regress on.
local images = require "npp.tasks.image_classification"
local tables = require "npp.tables"

---@type npp.Task
return tables.merge(images, { name = "audio_classification", data = "npp.data.heads.sounds" })
