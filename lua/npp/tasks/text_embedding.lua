-- A text becomes a vector. The loss is the user's.
local inputs = require "npp.tasks.inputs"
local towers = require "npp.tasks.towers"

---@type npp.Task
return {
  name = "text_embedding",
  data = "npp.data.heads.texts_alone",
  embeds = true,
  parts = towers.parts,
  unlabelled = towers.parts,
  sample = towers.sample,
  loss = towers.no_loss,
  predicted = inputs.logits,
}
