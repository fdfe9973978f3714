-- A statement about one picture or two has a class, such as true or false.
local pictured = require "npp.tasks.pictured"
local sequences = require "npp.tasks.sequence_classification"

local task = pictured.version_of(sequences)
task.name, task.data, task.peft_type = "visual_reasoning", "npp.data.heads.pictured_labels", nil

return task
