-- Mistral: Llama with a sliding window, which the releases from v0.2 on set to null.
local decoder = require "npp.nn.decoder"
local fields = require "npp.models.fields"
local heads = require "npp.nn.heads"

---@type npp.Family
return {
  prefix = "model",
  tasks = heads.DECODER_TASKS,
  lora_targets = { "q_proj", "v_proj" },
  config = decoder.fields {
    intermediate_size = fields.size(14336),
    num_key_value_heads = fields.or_none(fields.size(8)),
    max_position_embeddings = fields.size(131072),
    sliding_window = fields.or_none(fields.size(4096)),
  },
  build = function(config, net)
    local windows = decoder.windows(config, config.sliding_window, function()
      return true
    end)
    decoder.build(config, net, { windows = windows })
  end,
}
