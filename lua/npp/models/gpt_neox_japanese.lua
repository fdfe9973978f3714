-- GPT-NeoX-Japanese. Its only bias outside the norms follows the attention of the last block.
local activations = require "npp.nn.activations"
local fields = require "npp.models.fields"
local fused = require "npp.nn.fused"
local rope = require "npp.nn.rope"

---@param config table
---@param unit npp.Unit
---@param head_size integer
---@param is_last boolean
local function block(config, unit, head_size, is_last)
  local width, heads, dropout =
    config.hidden_size, config.num_attention_heads, config.hidden_dropout
  local inner = math.floor(width * config.intermediate_multiple_size)

  local input_norm = unit:layer_norm("input_layernorm", width, config.layer_norm_eps)
  local qkv = unit:linear("attention.query_key_value", width, 3 * width)
  local dense =
    unit:linear("attention.dense", width, width, { dropout = not is_last and dropout or 0 })
  local bias = is_last and unit:parameter("attention.dense_bias", { width })
  local drop = unit:dropout("attention.dense", dropout)
  local attend = unit:attention(
    "attention",
    { heads = heads, head_size = head_size, dropout = config.attention_dropout }
  )
  local mlp_norm = unit:layer_norm("post_attention_layernorm", width, config.layer_norm_eps)
  local up = unit:linear("mlp.dense_h_to_4h", width, inner)
  local down = unit:linear("mlp.dense_4h_to_h", inner, width, { dropout = dropout })

  function unit.forward(state)
    local q, k, v = fused.thirds(qkv(input_norm(state.hidden)), heads)
    local x = attend(rope.apply(q, state.rope, heads), rope.apply(k, state.rope, heads), v)
    local hidden = bias and state.hidden + drop(dense(x, { dtype = "f32" }) + bias())
      or dense(x, { residual = state.hidden })
    x = activations.apply(config.hidden_act, up(mlp_norm(hidden)))
    state.hidden = down(x, { residual = hidden })
  end
end

---@type npp.Family
return {
  prefix = "gpt_neox_japanese",
  lora_targets = { "query_key_value" }, -- PEFT has no default; this is GPT-NeoX's
  config = {
    vocab_size = fields.size(32000),
    hidden_size = fields.size(2560),
    intermediate_multiple_size = { "number", default = 4, min = 1, max = 64 },
    num_hidden_layers = fields.layers(32),
    num_attention_heads = fields.size(32),
    hidden_act = fields.activation "gelu",
    max_position_embeddings = fields.size(2048),
    rotary_pct = { "number", default = 1, min = 1, max = 1 }, -- transformers fails on less
    rotary_emb_base = { "number", default = 10000, min = 1 },
    layer_norm_eps = fields.epsilon(1e-5),
    attention_dropout = fields.probability(0.1),
    hidden_dropout = fields.probability(0),
    tie_word_embeddings = fields.flag(true),
  },
  build = function(config, net)
    local width, layers = config.hidden_size, config.num_hidden_layers
    local head_size = fields.quotient(config, "hidden_size", "num_attention_heads")

    local tokens = net:token_embedding("gpt_neox_japanese.embed_in", config.vocab_size, width)
    rope.unit(net, "gpt_neox_japanese.rotary_emb", rope.of_neox(config), head_size)
    for layer = 0, layers - 1 do
      block(config, net:unit("gpt_neox_japanese.layers." .. layer), head_size, layer == layers - 1)
    end
    net:layer("gpt_neox_japanese.final_layer_norm", function(unit)
      return unit:layer_norm("", width, config.layer_norm_eps)
    end)
    net:lm_head("embed_out", tokens, config.tie_word_embeddings)
  end,
}
