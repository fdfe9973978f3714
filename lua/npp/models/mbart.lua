-- mBART and mBART-50: BART with norms before each part. The decoder starts with the last label.
local bart = require "npp.nn.bart"
local seq2seq = require "npp.nn.seq2seq"

---@type npp.Family
return {
  prefix = "model",
  tasks = bart.TASKS,
  lora_targets = { "q_proj", "v_proj" },
  unused = bart.UNUSED,
  config = bart.fields(),
  build = function(config, net)
    bart.build(config, net, { pre_norm = true, final_norm = "layer_norm", shift = seq2seq.rotate })
  end,
}
