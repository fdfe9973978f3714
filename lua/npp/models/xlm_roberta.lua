-- XLM-RoBERTa and CamemBERT: RoBERTa with other vocabularies.
local encoder = require "npp.nn.encoder"

---@type npp.Family
return {
  model_types = { "xlm-roberta", "camembert" },
  prefix = "roberta",
  tasks = encoder.TASKS_WITH_CAUSAL_LM,
  lora_targets = { "query", "value" },
  config = encoder.fields(),
  build = function(config, net)
    encoder.embeddings(config, net, "roberta", { after_padding = true })
    encoder.blocks(config, net, "roberta")
    encoder.heads(config, net, "roberta", "roberta")
  end,
}
