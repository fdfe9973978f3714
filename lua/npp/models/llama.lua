-- Llama, and the models that share its code, such as SmolLM and TinyLlama.
local decoder = require "npp.nn.decoder"
local fields = require "npp.models.fields"
local heads = require "npp.nn.heads"

---@type npp.Family
return {
  prefix = "model",
  tasks = heads.DECODER_TASKS,
  prefixes = { question_answering = "transformer" },
  lora_targets = { "q_proj", "v_proj" },
  config = decoder.fields {
    attention_bias = fields.flag(false),
    mlp_bias = fields.flag(false),
  },
  build = function(config, net)
    decoder.build(config, net, {
      attention = { bias = config.attention_bias, output_bias = config.attention_bias },
      mlp = function(unit)
        return decoder.gated_mlp(config, unit, { bias = config.mlp_bias })
      end,
    })
  end,
}
