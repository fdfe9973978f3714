-- RoBERTa: BERT with fairseq's positions and heads.
local encoder = require "npp.nn.encoder"
local fields = require "npp.models.fields"

---@type npp.Family
return {
  prefix = "roberta",
  tasks = encoder.TASKS_WITH_CAUSAL_LM,
  lora_targets = { "query", "value" },
  config = encoder.fields { vocab_size = fields.size(50265) },
  build = function(config, net)
    encoder.embeddings(config, net, "roberta", { after_padding = true })
    encoder.blocks(config, net, "roberta")
    encoder.heads(config, net, "roberta", "roberta")
  end,
}
