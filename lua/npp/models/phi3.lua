-- Phi-3, 3.5 and 4: Llama with fused projections, and RoPE on all or a part of each head.
local activations = require "npp.nn.activations"
local decoder = require "npp.nn.decoder"
local fields = require "npp.models.fields"
local rope = require "npp.nn.rope"
local tables = require "npp.tables"

---@param config table
---@param unit npp.Unit
local function block(config, unit)
  local width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
  local heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
  local q_width, kv_width, outward = heads * size, kv_heads * size, { dropout = config.resid_pdrop }

  local input_norm = unit:rms_norm("input_layernorm", width, config.rms_norm_eps)
  local qkv_proj = unit:linear("self_attn.qkv_proj", width, q_width + 2 * kv_width)
  local o_proj = unit:linear("self_attn.o_proj", q_width, width, outward)
  local attend = unit:attention("self_attn", {
    heads = heads,
    kv_heads = kv_heads,
    head_size = size,
    window = config.sliding_window,
    dropout = config.attention_dropout,
  })
  local mlp_norm = unit:rms_norm("post_attention_layernorm", width, config.rms_norm_eps)
  local gate_up_proj = unit:linear("mlp.gate_up_proj", width, 2 * inner)
  local down_proj = unit:linear("mlp.down_proj", inner, width, outward)

  function unit.forward(state)
    local qkv = qkv_proj(input_norm(state.hidden))
    local q = rope.apply(qkv:columns(1, q_width), state.rope, heads)
    local k = rope.apply(qkv:columns(q_width + 1, kv_width), state.rope, kv_heads)
    local v = qkv:columns(q_width + kv_width + 1, kv_width)
    local hidden = o_proj(attend(q, k, v), { residual = state.hidden })
    local x = gate_up_proj(mlp_norm(hidden))
    x = activations.apply(config.hidden_act, x:columns(1, inner), x:columns(inner + 1, inner))
    state.hidden = down_proj(x, { residual = hidden })
  end
end

---The first releases called LongRoPE "su" or "yarn".
---@param given any
---@return any
local function renamed(given)
  local name = type(given) == "table" and (given.rope_type or given.type)
  return (name == "su" or name == "yarn") and tables.merge(given, { rope_type = "longrope" })
    or given
end

---@type npp.Family
return {
  prefix = "model",
  tasks = { "causal_lm", "sequence_classification", "token_classification" },
  lora_targets = { "qkv_proj" }, -- PEFT has no default
  config = decoder.fields {
    vocab_size = fields.size(32064),
    hidden_size = fields.size(3072),
    intermediate_size = fields.size(8192),
    max_position_embeddings = fields.size(4096),
    original_max_position_embeddings = fields.size(4096),
    rms_norm_eps = fields.epsilon(1e-5),
    resid_pdrop = fields.probability(0), -- transformers never applies its twin, embd_pdrop
    sliding_window = fields.size(),
    pad_token_id = fields.or_none { "integer", default = 32000 },
  },
  build = function(config, net)
    decoder.build(config, net, {
      block = function(unit)
        block(config, unit)
      end,
      rope = tables.merge(config, {
        rope_scaling = renamed(config.rope_scaling),
        rope_parameters = renamed(config.rope_parameters),
      }),
      is_partial = true,
    })
  end,
}
