-- Llama, and the models that share its code, such as SmolLM and TinyLlama.
local activations = require "npp.nn.activations"
local fields = require "npp.models.fields"
local rope = require "npp.nn.rope"

---@param config table
---@param unit npp.Unit
local function block(config, unit)
  local width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
  local heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
  local attention_bias, mlp_bias = { bias = config.attention_bias }, { bias = config.mlp_bias }

  local input_norm = unit:rms_norm("input_layernorm", width, config.rms_norm_eps)
  local q_proj = unit:linear("self_attn.q_proj", width, heads * size, attention_bias)
  local k_proj = unit:linear("self_attn.k_proj", width, kv_heads * size, attention_bias)
  local v_proj = unit:linear("self_attn.v_proj", width, kv_heads * size, attention_bias)
  local o_proj = unit:linear("self_attn.o_proj", heads * size, width, attention_bias)
  local attend = unit:attention("self_attn", {
    heads = heads,
    kv_heads = kv_heads,
    head_size = size,
    dropout = config.attention_dropout,
  })
  local mlp_norm = unit:rms_norm("post_attention_layernorm", width, config.rms_norm_eps)
  local gate_proj = unit:linear("mlp.gate_proj", width, inner, mlp_bias)
  local up_proj = unit:linear("mlp.up_proj", width, inner, mlp_bias)
  local down_proj = unit:linear("mlp.down_proj", inner, width, mlp_bias)

  function unit.forward(state)
    local x = input_norm(state.hidden)
    local q = rope.apply(q_proj(x), state.rope, heads)
    local k = rope.apply(k_proj(x), state.rope, kv_heads)
    local hidden = o_proj(attend(q, k, v_proj(x)), { residual = state.hidden })
    x = mlp_norm(hidden)
    x = activations.apply(config.hidden_act, gate_proj(x), up_proj(x))
    state.hidden = down_proj(x, { residual = hidden })
  end
end

---@type npp.Family
return {
  prefix = "model",
  lora_targets = { "q_proj", "v_proj" },
  config = {
    vocab_size = fields.size(32000),
    hidden_size = fields.size(4096),
    intermediate_size = fields.size(11008),
    num_hidden_layers = fields.layers(32),
    num_attention_heads = fields.size(32),
    num_key_value_heads = fields.size(),
    head_dim = { "integer", min = 2, max = 256 },
    hidden_act = fields.activation "silu",
    max_position_embeddings = fields.size(2048),
    original_max_position_embeddings = fields.size(),
    rms_norm_eps = fields.epsilon(1e-6),
    attention_bias = fields.flag(false),
    attention_dropout = fields.probability(0),
    mlp_bias = fields.flag(false),
    tie_word_embeddings = fields.flag(false),
  },
  build = function(config, net)
    config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
    config.head_dim = config.head_dim
      or fields.quotient(config, "hidden_size", "num_attention_heads")
    fields.quotient(config, "num_attention_heads", "num_key_value_heads")

    local tokens = net:token_embedding(
      "model.embed_tokens",
      config.vocab_size,
      config.hidden_size,
      config.pad_token_id
    )
    rope.unit(net, "model.rotary_emb", config, config.head_dim)
    for layer = 0, config.num_hidden_layers - 1 do
      block(config, net:unit("model.layers." .. layer))
    end
    net:layer("model.norm", function(unit)
      return unit:rms_norm("", config.hidden_size, config.rms_norm_eps)
    end)
    net:lm_head("lm_head", tokens, config.tie_word_embeddings)
  end,
}
