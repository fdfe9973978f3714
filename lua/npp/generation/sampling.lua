-- Chooses a sequence's next token. The rules that depend on its tokens so far are here, and touch
-- few logits; the filters that read them all are in src/sampling.
local core = require "npp.core"
local errors = require "npp.errors"
local ops = require "npp.ops"
local random = require "npp.random"

local sampling = {}

local BANNED, FORCED = -math.huge, math.huge
local LEAST_TEMPERATURE = 0.01 -- below it, a device's f32 would round the luck away

---@param settings table
---@return boolean whether a draw is from all the tokens
local function is_unfiltered(settings)
  return settings.temperature >= LEAST_TEMPERATURE
    and settings.top_k == 0
    and settings.top_p >= 1
    and settings.min_p == 0
    and settings.typical_p >= 1
    and settings.epsilon_cutoff == 0
    and settings.eta_cutoff == 0
end

---@param settings table
---@return boolean whether the device can choose: the likeliest token, or a draw from all
function sampling.is_plain(settings)
  for _, name in ipairs {
    "biases",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
  } do
    if settings[name][1] then
      return false
    end
  end
  return (not settings.do_sample or is_unfiltered(settings))
    and settings.num_beams == 1
    and settings.encoder_no_repeat_ngram_size == 0
    and settings.repetition_penalty == 1
    and settings.no_repeat_ngram_size == 0
    and (settings.min_new_tokens or settings.min_length) == 0
end

---@param ids integer[]
---@param pattern integer[]
---@param first integer
---@param count integer
---@return boolean whether the ids end with that much of the pattern
local function ends_with(ids, pattern, first, count)
  for i = 0, count - 1 do
    if ids[#ids - count + 1 + i] ~= pattern[first + i] then
      return false
    end
  end
  return true
end

---@param biases table<integer, number>
---@param ids integer[]
---@param bias number
local function set_all(biases, ids, bias)
  for _, id in ipairs(ids) do
    biases[id] = bias
  end
end

---@param sequence npp.Sequence
---@param settings table
---@return npp.core.LogitChanges
function sampling.changes(sequence, settings)
  local ids, biases, penalties = sequence.input_ids, {}, {}
  local new = #ids - sequence.prompt_length
  for _, entry in ipairs(settings.biases) do
    local id, before = entry.ids[#entry.ids], #entry.ids - 1
    local is_exempt = entry.is_ban and before == 0 and sequence.stops[id]
    if not is_exempt and ends_with(ids, entry.ids, 1, before) then
      biases[id] = (biases[id] or 0) + entry.bias
    end
  end
  for i = 1, settings.repetition_penalty ~= 1 and #ids or 0 do
    penalties[ids[i]] = settings.repetition_penalty
  end
  local size = settings.no_repeat_ngram_size
  for first = 1, size > 0 and #ids - size + 1 or 0 do
    if ends_with(ids, ids, first, size - 1) then
      biases[ids[first + size - 1]] = BANNED
    end
  end
  size = settings.encoder_no_repeat_ngram_size
  local source = sequence.source_ids or ids
  local length = sequence.source_ids and #source or sequence.prompt_length
  for first = 1, size > 0 and length - size + 1 or 0 do
    if ends_with(ids, source, first, size - 1) then
      biases[source[first + size - 1]] = BANNED
    end
  end
  if new < (settings.min_new_tokens or settings.min_length - sequence.prompt_length) then
    for id in pairs(sequence.stops) do
      biases[id] = BANNED
    end
  end
  local forced = #ids == sequence.longest - 1 and settings.forced_eos_token_id or {}
  forced = #ids == 1 and not forced[1] and settings.forced_bos_token_id or forced
  set_all(biases, forced, FORCED)
  set_all(biases, settings.suppress_tokens, BANNED)
  local is_start = new == (sequence.prompt_length == 1 and #settings.forced_bos_token_id or 0)
  set_all(biases, is_start and settings.begin_suppress_tokens or {}, BANNED)
  if not forced[1] then
    return { biases = biases, penalties = penalties }
  end
  local allowed = {}
  for _, id in ipairs(forced) do
    allowed[#allowed + 1] = biases[id] == FORCED and id or nil
  end
  return { biases = biases, forced = allowed }
end

---@param sequence npp.Sequence
---@return integer key that its next token is drawn from, on the host or on a device
local function next_key(sequence)
  return random.mix(sequence.key, #sequence.input_ids)
end

---Records the choice of each row's token on the device, for plain settings.
---@param logits npp.Tensor [targets, vocabulary]
---@param graph npp.Graph
---@param temperature number 0 for the likeliest
---@return npp.Tensor ids
function sampling.record(logits, graph, temperature)
  if temperature == 0 then
    return logits:argmax()
  end
  local keys = graph:input("draws", "i32", { "targets", 2 }, function(micro_batch)
    local packed = {}
    for _, part in ipairs(micro_batch.parts) do
      packed[#packed + 1] = part.targets[1] and string.pack("<i8", next_key(part.row))
    end
    return table.concat(packed)
  end)
  return (ops.apply("argmax", { logits, keys }, { scale = 1 / temperature }))
end

---@param logits string f32 [rows, vocabulary]
---@param row integer
---@param vocabulary integer
---@param sequence npp.Sequence
---@param settings table
---@return integer id
function sampling.choose(logits, row, vocabulary, sequence, settings)
  local changes = sampling.changes(sequence, settings)
  local id = core.sample(logits, row, vocabulary, settings, changes, next_key(sequence))
  return errors.check(id, "model:generate: the options leave no token that may come next")
end

return sampling
