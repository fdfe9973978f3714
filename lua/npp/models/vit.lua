-- ViT. Its modules have the names of transformers 5; checkpoints have the older ones.
local fields = require "npp.models.fields"
local vision = require "npp.nn.vision"

---@type npp.Family
return {
  prefix = "vit",
  tasks = { "image_classification", "masked_image_modeling" },
  lora_targets = { "q_proj", "v_proj" },
  unused = { "%.mask_token$", "^decoder%.0%." },
  config = vision.config { encoder_stride = fields.size(16), head_dim = fields.head_size() },
  build = function(config, net)
    vision.embeddings(config, net, "vit.embeddings", vision.pixels(config, net), { "cls_token" })
    vision.encoder(config, net, "vit", true)
    vision.head(config, net)
  end,
}
