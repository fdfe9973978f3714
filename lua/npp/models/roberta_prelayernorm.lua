-- RoBERTa with a norm before each half of a block, and one after the last block.
local encoder = require "npp.nn.encoder"
local fields = require "npp.models.fields"

local PREFIX = "roberta_prelayernorm"

---@type npp.Family
return {
  model_types = { "roberta-prelayernorm" },
  prefix = PREFIX,
  tasks = encoder.TASKS_WITH_CAUSAL_LM,
  lora_targets = { "query", "value" },
  config = encoder.fields { vocab_size = fields.size(50265) },
  build = function(config, net)
    encoder.embeddings(config, net, PREFIX, { after_padding = true })
    encoder.blocks(config, net, PREFIX, { pre_norm = "intermediate.LayerNorm" })
    net:layer(PREFIX .. ".LayerNorm", function(unit)
      return unit:layer_norm("", config.hidden_size, config.layer_norm_eps)
    end)
    encoder.heads(config, net, PREFIX, "roberta")
  end,
}
