-- GPT-NeoX, and Pythia. RoPE turns a part of each head, and attention and the MLP usually read the
-- same input, side by side.
local activations = require "npp.nn.activations"
local fields = require "npp.models.fields"
local fused = require "npp.nn.fused"
local rope = require "npp.nn.rope"
local task_heads = require "npp.nn.heads"

---@param config table
---@param unit npp.Unit
---@param head_size integer
local function block(config, unit, head_size)
  local width, inner = config.hidden_size, config.intermediate_size
  local heads, bias, dropout =
    config.num_attention_heads, config.attention_bias, config.hidden_dropout

  local input_norm = unit:layer_norm("input_layernorm", width, config.layer_norm_eps)
  local qkv = unit:linear("attention.query_key_value", width, 3 * width, { bias = bias })
  local dense = unit:linear("attention.dense", width, width, { bias = bias, dropout = dropout })
  local attend = unit:attention(
    "attention",
    { heads = heads, head_size = head_size, dropout = config.attention_dropout }
  )
  local mlp_norm = unit:layer_norm("post_attention_layernorm", width, config.layer_norm_eps)
  local up = unit:linear("mlp.dense_h_to_4h", width, inner, { bias = true })
  local down = unit:linear("mlp.dense_4h_to_h", inner, width, { bias = true, dropout = dropout })

  function unit.forward(state)
    local q, k, v = fused.thirds(qkv(input_norm(state.hidden)), heads)
    q, k = rope.apply(q, state.rope, heads), rope.apply(k, state.rope, heads)
    local hidden = dense(attend(q, k, v), { residual = state.hidden })
    local x = mlp_norm(config.use_parallel_residual and state.hidden or hidden)
    state.hidden = down(activations.apply(config.hidden_act, up(x)), { residual = hidden })
  end
end

---@type npp.Family
return {
  prefix = "gpt_neox",
  tasks = task_heads.DECODER_TASKS,
  lora_targets = { "query_key_value" },
  config = {
    vocab_size = fields.size(50432),
    hidden_size = fields.size(6144),
    intermediate_size = fields.size(24576),
    num_hidden_layers = fields.layers(44),
    num_attention_heads = fields.size(64),
    hidden_act = fields.activation "gelu",
    max_position_embeddings = fields.size(2048),
    rotary_pct = { "number", default = 0.25, min = 0, max = 1 },
    rotary_emb_base = { "number", default = 10000, min = 1 },
    layer_norm_eps = fields.epsilon(1e-5),
    use_parallel_residual = fields.flag(true),
    attention_bias = fields.flag(true),
    attention_dropout = fields.probability(0),
    hidden_dropout = fields.probability(0),
    classifier_dropout = fields.probability(0.1),
    tie_word_embeddings = fields.flag(false),
  },
  build = function(config, net)
    local width = config.hidden_size
    local head_size = fields.quotient(config, "hidden_size", "num_attention_heads")

    local tokens = net:token_embedding("gpt_neox.embed_in", config.vocab_size, width)
    net:layer("gpt_neox.emb_dropout", function(unit)
      return unit:dropout("", config.hidden_dropout)
    end)
    rope.unit(net, "gpt_neox.rotary_emb", rope.of_neox(config), head_size, { is_partial = true })
    for layer = 0, config.num_hidden_layers - 1 do
      block(config, net:unit("gpt_neox.layers." .. layer), head_size)
    end
    net:layer("gpt_neox.final_layer_norm", function(unit)
      return unit:layer_norm("", width, config.layer_norm_eps)
    end)
    task_heads.decoder(config, net, tokens, { token_head = "classifier" })
    if net.output_embedding then -- transformers 4 called the module so too
      net.output_embedding.weight.stored_name = "embed_out.weight"
    end
  end,
}
