-- The logits of rows that have no labels, for any task.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local extents = require "npp.pipeline.extents"
local micro_batches = require "npp.pipeline.micro_batches"
local prompts = require "npp.generation.prompts"

local logits = {}

local MICRO_BATCH_TOKENS = 1024

---@param model npp.Model
---@param row npp.Row which needs no labels
---@param label string
---@return npp.MicroBatch
---@return table<string, integer> extents to record it with
function logits.micro_batch(model, row, label)
  local parts = model.net.task.unlabelled(row, model, label)
  for _, part in ipairs(parts) do
    micro_batches.measure(part, model.net)
  end
  local micro_batch = micro_batches.of(parts)
  return micro_batch, (extents.needed(model.net, { micro_batch }, micro_batch.size))
end

---model:logits
---@param model npp.Model
---@param prompt string|table text, ids, messages, or a row
---@return npp.Tensor logits f32 [targets, the head's outputs], on the head's device
---@return npp.Tensor? entity_logits f32 [entities, their vocabulary], of LUKE's masked LM
function logits.of(model, prompt)
  model:check_open()
  model:follow_map()
  local label, net = "model:logits: the prompt", model.net
  local row = type(prompt) == "table" and prompt.input_ids and prompt
    or { input_ids = prompts.encode(model, prompt, label, {}) }
  local micro_batch, sizes = logits.micro_batch(model, row --[[@as npp.Row]], label)
  local program <close> = model:record({ extents = sizes }, function(state, pass)
    return pass.graph:compile { net:logits(state, pass), state.entity_logits }
  end)
  model:load_weights()
  local outputs, results = program:run({ micro_batch })[1], {}
  local shapes = {
    { micro_batch.targets, net.head.out_features },
    { sizes.entities, model.config.entity_vocab_size },
  }
  for i, bytes in ipairs(outputs) do
    results[i] = Tensor.from_bytes(bytes, net.head.unit.device, "f32", shapes[i])
  end
  return table.unpack(results)
end

---Gives each part its `logits`: a list for each of its targets.
---@param model npp.Model
---@param parts npp.Part[]
function logits.fill(model, parts)
  local net, sizes = model.net, {}
  for _, part in ipairs(parts) do
    micro_batches.measure(part, net)
  end
  local split = micro_batches.by_tokens(parts, 1, MICRO_BATCH_TOKENS)
  for _, micro_batch in ipairs(split) do
    for name in pairs(extents.typical(net, micro_batch.parts, 1)) do
      sizes[name] = math.max(sizes[name] or 1, micro_batch[name])
    end
  end
  local program <close> = model:record({ extents = sizes }, function(state, pass)
    return pass.graph:compile { net:logits(state, pass) }
  end)
  model:load_weights()
  local bytes = 4 * net.head.out_features
  for m, outputs in ipairs((program:run(split))) do
    local taken = 0
    for _, part in ipairs(split[m].parts) do
      part.logits = {}
      for target = 1, #part.targets do
        part.logits[target], taken =
          core.unpack("f32", outputs[1]:sub(taken + 1, taken + bytes)), taken + bytes
      end
    end
  end
end

return logits
