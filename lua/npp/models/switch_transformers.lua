-- Switch Transformers: T5 in which some feed-forward parts are experts, one for each token.
local fields = require "npp.models.fields"
local router_losses = require "npp.nn.router_losses"
local sparse = require "npp.nn.sparse"
local t5 = require "npp.nn.t5"
local tables = require "npp.tables"

local COUNT = { "integer", min = 0, max = 1024 }

---How many layers apart a stack's sparse ones are. It wins where a file has it.
---@param config table
---@param stack "encoder"|"decoder"
---@return integer
local function sparse_step(config, stack)
  local layers = stack == "decoder" and config.num_decoder_layers or config.num_layers
  local count = config[("num_sparse_%s_layers"):format(stack)]
  return config[stack .. "_sparse_step"] or count > 0 and layers // count or layers
end

---@type npp.Family
return {
  prefix = "switch_transformers",
  tasks = { "seq2seq_lm" },
  lora_targets = { "q", "v" },
  unused = t5.UNUSED,
  config = t5.fields(sparse.fields {
    d_model = fields.size(768),
    num_layers = fields.layers(12),
    num_decoder_layers = fields.or_none(fields.layers(12)),
    num_heads = fields.size(12),
    dense_act_fn = fields.activation "relu",
    num_sparse_encoder_layers = tables.merge(COUNT, { default = 3 }),
    num_sparse_decoder_layers = tables.merge(COUNT, { default = 3 }),
    encoder_sparse_step = COUNT,
    decoder_sparse_step = COUNT,
    num_experts = sparse.count(8),
    expert_capacity = fields.size(64),
    router_jitter_noise = fields.probability(0.01),
    router_z_loss_coef = fields.epsilon(0.001),
    router_aux_loss_coef = fields.epsilon(0.001),
  }),
  build = function(config, net)
    local ungated = tables.merge(config, { is_gated_act = false })
    local losses =
      { encoder = router_losses.switch(config), decoder = router_losses.switch(config) }
    local function feed_forward(unit, name, layer)
      local stack = layer.is_decoder and "decoder" or "encoder"
      local step = sparse_step(config, stack)
      if step == 0 or step > 1 and layer.index % step ~= 1 then
        return t5.feed_forward(ungated, unit, name .. ".mlp", { quantizes_wo = true })
      end
      local mixture = sparse.top_1(config, unit, name .. ".mlp", {
        activation = config.dense_act_fn,
        is_wide = true,
        loss = step > 1 and losses[stack] or nil, -- as in the reference
      })
      local drop = unit:dropout(name .. ".dropout", config.dropout_rate)
      return function(x, residual)
        return residual + drop(mixture(x))
      end
    end
    t5.body(config, net, { feed_forward = feed_forward })
    t5.lm_head(config, net)
  end,
}
