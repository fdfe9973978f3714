-- Data2Vec-Text: RoBERTa under another prefix, and pretrained in another way.
local encoder = require "npp.nn.encoder"

---@type npp.Family
return {
  model_types = { "data2vec-text" },
  prefix = "data2vec_text",
  tasks = encoder.TASKS_WITH_CAUSAL_LM,
  lora_targets = { "query", "value" },
  config = encoder.fields(),
  build = function(config, net)
    encoder.embeddings(config, net, "data2vec_text", { after_padding = true })
    encoder.blocks(config, net, "data2vec_text")
    encoder.heads(config, net, "data2vec_text", "roberta")
  end,
}
