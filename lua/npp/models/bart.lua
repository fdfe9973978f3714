-- BART: norms after each residual, and learnt positions.
local bart = require "npp.nn.bart"

---@type npp.Family
return {
  prefix = "model",
  tasks = bart.TASKS,
  lora_targets = { "q_proj", "v_proj" },
  unused = bart.UNUSED,
  config = bart.fields {
    decoder_start_token_id = { "integer", default = 2 },
  },
  build = function(config, net)
    bart.build(config, net, {})
  end,
}
