-- Runs sequences through a decoder in rounds. A row that ends leaves, and one that waits takes its
-- room in the cache; so a round may mix prompts' pieces with other rows' single tokens.
local core = require "npp.core"
local devices = require "npp.devices"
local errors = require "npp.errors"
local losses = require "npp.pipeline.loss"

local batch = {}

-- A micro-batch reads all of a stage's weights, which takes about as long as this many tokens do.
local FIXED_COST = { cpu = 8, cuda = 64, offloaded = 1024 }

---Finds a sequence a run of free places in the cache.
---@param live npp.Sequence[] in the order of their places; it is added
---@param sequence npp.Sequence
---@param capacity integer
---@return boolean placed
local function admit(live, sequence, capacity)
  local start = 0
  for i = 1, #live + 1 do
    local neighbour = live[i]
    if (neighbour and neighbour.cache_start or capacity) - start >= sequence.longest - 1 then
      sequence.cache_start = start
      table.insert(live, i, sequence)
      return true
    elseif neighbour then
      start = neighbour.cache_start + neighbour.longest - 1 -- the last token is never fed back
    end
  end
  return false
end

---@param model npp.Model
---@return integer tokens
local function fixed_cost(model)
  local cost = 0
  for _, parameter in ipairs(model:parameters()) do
    local tensor = parameter.tensor
    cost = math.max(cost, FIXED_COST[tensor.offload and "offloaded" or devices.kind(tensor.device)])
  end
  return cost
end

---With m micro-batches and s stages, a round takes (m + s - 1) * (fixed + tokens / m).
---@param decoder npp.Decoder
---@param live npp.Sequence[]
---@param fixed integer
---@return integer size the tokens of each micro-batch with which that is least
local function best_size(decoder, live, fixed)
  local tokens = 0
  for _, sequence in ipairs(live) do
    tokens = tokens + #sequence.input_ids - sequence.cached
  end
  local count = math.floor(math.sqrt((#decoder.program.devices - 1) * tokens / fixed) + 0.5)
  count = math.max(math.min(count, decoder.micro_batches), 1)
  return math.min(math.ceil(tokens / count), decoder.tokens)
end

---Cuts the tokens that are not in the cache into micro-batches, as far as one run goes. A row is in
---each at most once, and its pieces keep their order.
---@param decoder npp.Decoder
---@param live npp.Sequence[]
---@param size integer the most tokens in one
---@param rows integer the most rows in one
---@return npp.MicroBatch[]
local function cut(decoder, live, size, rows)
  local micro_batches, current = {}, nil
  for _, sequence in ipairs(live) do
    local first, length = sequence.cached + 1, #sequence.input_ids
    while first <= length do
      local needed = decoder.whole_prompts and length - first + 1 or 1
      if not current or current.tokens + needed > size or current.rows == rows then
        if #micro_batches == decoder.micro_batches then
          return micro_batches
        end
        current = { tokens = 0, rows = 0, targets = 0, parts = {} }
        table.insert(micro_batches, current)
      end
      local last = math.min(length, first + math.max(size - current.tokens, needed) - 1)
      local part =
        { row = sequence, first = first, last = last, cache_start = sequence.cache_start }
      part.targets = { last == length and last or nil }
      table.insert(current.parts, part)
      current.tokens, current.rows = current.tokens + last - first + 1, current.rows + 1
      current.targets, first = current.targets + #part.targets, last + 1
    end
  end
  return micro_batches
end

---Picks a sequence's next token from a micro-batch's output, in which it has the given row.
---@alias npp.Chooser fun(output: string, row: integer, sequence: npp.Sequence): integer

---@param micro_batch npp.MicroBatch
---@param outputs string[]
---@param choose npp.Chooser
---@param net npp.Net
local function advance(micro_batch, outputs, choose, net)
  if not losses.is_finite(string.unpack("f", outputs[2])) then
    errors.raise "model:generate: the logits are not finite; are the weights damaged?"
  end
  local row = 0
  for _, part in ipairs(micro_batch.parts) do
    local sequence = part.row --[[@as npp.Sequence]]
    sequence.cached = part.last
    if part.targets[1] then
      row = row + 1
      sequence:append(choose(outputs[1], row, sequence))
      sequence.cached = #sequence.input_ids == net.long_length and 0 or part.last
    end
  end
end

---Runs until every sequence has ended.
---@param model npp.Model
---@param decoder npp.Decoder allocated, with room for the longest sequence
---@param sequences npp.Sequence[]
---@param choose npp.Chooser
---@param rows? integer the most in a micro-batch; default: by their cost
function batch.run(model, decoder, sequences, choose, rows)
  local live, admitted, fixed = {}, 0, fixed_cost(model)
  while live[1] or admitted < #sequences do
    core.check_interrupt()
    errors.check(model.version == decoder.version, "model:generate: on_token changed the model")
    while admitted < #sequences and #live < decoder.rows do
      if not admit(live, sequences[admitted + 1], decoder.cache.capacity) then
        break
      end
      admitted = admitted + 1
    end
    local size = rows and decoder.tokens or best_size(decoder, live, fixed)
    local micro_batches = cut(decoder, live, size, rows or decoder.rows)
    for m, outputs in ipairs((decoder.program:run(micro_batches))) do
      advance(micro_batches[m], outputs, choose, model.net)
    end
    model:check_open()
    for i = #live, 1, -1 do
      if live[i].finish_reason then
        table.remove(live, i)
      end
    end
  end
end

return batch
