-- PLBart: BART's blocks, with mBART's way of starting the decoder.
local bart = require "npp.nn.bart"
local fields = require "npp.models.fields"
local seq2seq = require "npp.nn.seq2seq"

---@type npp.Family
return {
  prefix = "model",
  tasks = { "seq2seq_lm", "causal_lm", "sequence_classification" },
  lora_targets = { "q_proj", "v_proj" },
  unused = bart.UNUSED,
  config = bart.fields {
    vocab_size = fields.size(50005),
    d_model = fields.size(768),
    encoder_layers = fields.layers(6),
    decoder_layers = fields.layers(6),
    encoder_ffn_dim = fields.size(3072),
    decoder_ffn_dim = fields.size(3072),
    encoder_attention_heads = fields.size(12),
    decoder_attention_heads = fields.size(12),
    attention_dropout = fields.probability(0.1),
    scale_embedding = fields.flag(true),
  },
  build = function(config, net)
    bart.build(config, net, { shift = seq2seq.rotate })
  end,
}
