-- BERT: learned positions, token types, and a norm after each residual.
local encoder = require "npp.nn.encoder"

---@type npp.Family
return {
  prefix = "bert",
  tasks = encoder.TASKS_WITH_CAUSAL_LM,
  classes = { causal_lm = "BertLMHeadModel" },
  lora_targets = { "query", "value" },
  config = encoder.fields { pad_token_id = { "integer", default = 0, min = 0 } },
  build = function(config, net)
    encoder.embeddings(config, net, "bert")
    encoder.blocks(config, net, "bert")
    encoder.heads(config, net, "bert", "bert")
  end,
}
