-- Qwen2 (with 1.5 and 2.5) has biases on q, k and v. Qwen3 normalizes each head of q and k instead.
local decoder = require "npp.nn.decoder"
local fields = require "npp.models.fields"
local heads = require "npp.nn.heads"

---@type npp.Family
return {
  model_types = { "qwen2", "qwen3" },
  prefix = "model",
  tasks = heads.DECODER_TASKS,
  prefixes = { question_answering = "transformer" },
  lora_targets = { "q_proj", "v_proj" },
  config = decoder.fields {
    vocab_size = fields.size(151936),
    intermediate_size = fields.size(22016),
    num_key_value_heads = fields.or_none(fields.size(32)),
    max_position_embeddings = fields.size(32768),
    attention_bias = fields.flag(false), -- Qwen3's
    use_sliding_window = fields.flag(false),
    sliding_window = fields.or_none(fields.size(4096)),
    max_window_layers = { "integer", default = 28, min = 0 },
  },
  build = function(config, net)
    local attention = { bias = true } ---@type npp.DecoderAttention
    if config.model_type == "qwen3" then
      config.head_dim = config.head_dim or 128
      attention =
        { bias = config.attention_bias, output_bias = config.attention_bias, head_norm = true }
    end
    local window = config.use_sliding_window and config.sliding_window or nil
    local windows = decoder.windows(config, window, function(layer)
      return layer >= config.max_window_layers
    end)
    decoder.build(config, net, { attention = attention, windows = windows })
  end,
}
