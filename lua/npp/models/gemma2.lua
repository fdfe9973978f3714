-- Gemma 2. Every other layer has a window, and tanh caps the scores of attention and the logits.
local fields = require "npp.models.fields"
local gemma = require "npp.models.gemma"
local rope = require "npp.nn.rope"

---@type npp.Family
return {
  prefix = "model",
  tasks = { "causal_lm", "sequence_classification", "token_classification" },
  lora_targets = { "q_proj", "v_proj" },
  config = gemma.fields {
    vocab_size = fields.size(256000),
    max_position_embeddings = fields.size(8192),
    attn_logit_softcapping = gemma.cap(50),
    final_logit_softcapping = gemma.cap(30),
  },
  build = function(config, net)
    gemma.build(config, net, {
      path = "model",
      period = 2,
      rope = function(name)
        rope.unit(net, name, config, config.head_dim)
        return "rope"
      end,
    })
  end,
}
