-- mT5: T5 1.1 with other defaults. It never scales the head's input.
local fields = require "npp.models.fields"
local kin = require "npp.models.t5"
local t5 = require "npp.nn.t5"
local tables = require "npp.tables"

---@type npp.Family
return tables.merge(kin, {
  config = t5.fields {
    vocab_size = fields.size(250112),
    d_ff = fields.size(1024),
    num_layers = fields.layers(8),
    num_heads = fields.size(6),
    feed_forward_proj = { "string", default = "gated-gelu" },
    decoder_start_token_id = { "integer", default = 0 },
  },
  build = function(config, net)
    kin.build(config, net, false)
  end,
})
