-- CodeGen: GPT-J with one projection for q, k and v, laid out for the four shards of its training.
local errors = require "npp.errors"
local fused = require "npp.nn.fused"
local gptj = require "npp.models.gptj"

local SHARDS = 4

---@type npp.Projections
local function projections(config, unit)
  if config.n_head % SHARDS ~= 0 then
    errors.raise("'n_head' must be a multiple of %d, not %d", SHARDS, config.n_head)
  end
  local qkv_proj = unit:linear("attn.qkv_proj", config.n_embd, 3 * config.n_embd)
  return function(x)
    local q, v, k = fused.thirds(qkv_proj(x), SHARDS)
    return q, k, v
  end
end

---@type npp.Family
return {
  prefix = "transformer",
  lora_targets = { "qkv_proj" },
  config = gptj.config,
  build = function(config, net)
    gptj.build(config, net, projections)
  end,
}
