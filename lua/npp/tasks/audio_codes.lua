-- A VQ-VAE's encoder: the likeliest id at each token is its code. The loss is the commitment loss,
-- which draws the encoder's output to the codebook.
local floats = require "npp.nn.floats"
local inputs = require "npp.tasks.inputs"
local whole_inputs = require "npp.tasks.whole_inputs"

---@param given npp.Row
---@param model npp.Model
---@param label string
---@return npp.Part[]
local function parts(given, model, label)
  local part = whole_inputs.part(given, model, label)
  part.targets = inputs.every(part.last)
  return { part }
end

---@type npp.Task
return {
  name = "audio_codes",
  data = "npp.data.heads.samples",
  takes_floats = true,
  parts = parts,
  unlabelled = parts,
  sample = function(net, length)
    return { input_values = floats.made_up { length * net.music.hop }, is_sample = true }
  end,
  loss = function(output)
    local net, vqvae = output.net, output.net.music.vqvae
    local apart = output.hidden - net:tensor_of(net.head.weight):gather(output:logits():argmax())
    return (apart * apart):sum() * (vqvae.commit / vqvae.embed_dim), "tokens"
  end,
}
