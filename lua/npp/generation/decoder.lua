-- A forward-only step with a KV cache, and the memory that the two take.
local Tensor = require "npp.tensor"
local core = require "npp.core"
local devices = require "npp.devices"
local errors = require "npp.errors"
local format = require "npp.format"
local memory = require "npp.placement.memory"
local ops = require "npp.ops"

local PROMPT_CHUNK, LEAST_CHUNK = 256, 16 -- tokens in a micro-batch
local DEFAULT_ROWS = 64
local MICRO_BATCHES_PER_STAGE = 4

---The keys and values of the tokens so far, on the devices of their layers. Each row has a run of
---the places.
---@class npp.Cache
---@field capacity integer tokens
---@field tensors npp.Tensor[]
local Cache = {}
Cache.__index = Cache

---Records the storing of new tokens' values.
---@param values npp.Tensor [tokens, width]
---@param places npp.Tensor i32 [tokens]
---@return npp.Tensor all [capacity, width]
function Cache:append(values, places)
  local tensor = Tensor.declare(values.device, values.dtype, { self.capacity, values.shape[2] })
  table.insert(self.tensors, tensor)
  return (ops.apply("scatter", { values, places }, { into = { tensor } }))
end

---What generation must make room for.
---@class npp.GenerationJob
---@field lengths integer[] the places that each row needs in the cache
---@field prompt_tokens integer of all rows together
---@field is_plain? boolean only the likeliest token is wanted, not the logits
---@field batch_size? integer

---@class npp.Decoder
---@field program npp.Program each micro-batch gives ids or logits, and then the sum of the logits
---@field cache npp.Cache
---@field is_plain boolean
---@field whole_prompts? boolean
---@field rows integer the most at once
---@field tokens integer the most in a micro-batch
---@field micro_batches integer the most in a run
---@field version integer the model's, when it was recorded
local Decoder = {}
Decoder.__index = Decoder

---Records it, and allocates nothing.
---@param model npp.Model
---@param job npp.GenerationJob
---@param rows? integer default: all, up to the job's batch size
---@param chunk? integer
---@return npp.Decoder
function Decoder.new(model, job, rows, chunk)
  local lengths = table.move(job.lengths, 1, #job.lengths, 1, {})
  table.sort(lengths)
  rows = rows or math.min(#lengths, job.batch_size or DEFAULT_ROWS)
  local total = 0
  for _, length in ipairs(lengths) do
    total = total + length
  end
  -- The longest row, and beside it rows of the others' mean length.
  local longest = lengths[#lengths]
  local capacity = longest + (total - longest) * (rows - 1) // math.max(#lengths - 1, 1)
  chunk = math.max(chunk or PROMPT_CHUNK, model.net.whole_prompts and longest or 1)
  local self = setmetatable({
    whole_prompts = model.net.whole_prompts,
    cache = setmetatable({ capacity = capacity, tensors = {} }, Cache),
    is_plain = job.is_plain or false,
    rows = rows,
    tokens = math.max(math.min(job.prompt_tokens, capacity, chunk), rows),
    version = model.version,
  }, Decoder)
  local recording = { extents = { tokens = self.tokens, rows = rows, targets = rows } }
  recording.cache = self.cache
  self.program = model:record(recording, function(state, pass)
    local logits = model.net:logits(state, pass)
    return pass.graph:compile { self.is_plain and logits:argmax() or logits, logits:sum() }
  end)
  self.micro_batches = MICRO_BATCHES_PER_STAGE * #self.program.devices
  return self
end

---@class npp.GenerationBytes
---@field cache integer
---@field arena integer

---@return table<string, npp.GenerationBytes> by device
function Decoder:bytes()
  local bytes = {}
  for device, arena in pairs(self.program:arenas(self.micro_batches)) do
    bytes[device] = { cache = 0, arena = arena }
  end
  for _, tensor in ipairs(self.cache.tensors) do
    bytes[tensor.device].cache = bytes[tensor.device].cache + tensor:size()
  end
  return bytes
end

---@param model npp.Model
---@return table<string, integer> room what each device's budget leaves beside the model
local function room_of(model)
  local room, used = {}, model:used_devices()
  for _, device in ipairs(used) do
    room[device] = memory.budget(model, device, used) - model:resident_bytes(device)
  end
  for _, parameter in ipairs(model:parameters()) do
    local tensor = parameter.tensor
    if parameter:is_pending() and not tensor.offload then
      room[tensor.device] = room[tensor.device] - tensor:size() * (tensor.grad and 2 or 1)
    end
  end
  return room
end

---@private
---@param room table<string, integer>
---@return string? shortage with the numbers; nil if it fits
function Decoder:shortage(room)
  local bytes, lines = self:bytes(), {}
  for _, device in ipairs(errors.names(bytes)) do
    local cache, arena, free = bytes[device].cache, bytes[device].arena, room[device]
    if cache + arena > free then
      lines[#lines + 1] = ("%s needs %s for the KV cache and %s for activations, and %s"):format(
        device,
        format.bytes(cache),
        format.bytes(arena),
        free > 0 and "the weights leave " .. format.bytes(free)
          or ("the weights alone are %s too much"):format(format.bytes(-free))
      )
    end
  end
  return lines[1] and table.concat(lines, "\n")
end

---The decoder with the most rows at once that fits the budgets.
---@param model npp.Model
---@param job npp.GenerationJob
---@return npp.Decoder? decoder
---@return string? shortage if not even one row fits
function Decoder.fit(model, job)
  local room, decoder, chunk = room_of(model), Decoder.new(model, job), PROMPT_CHUNK
  while true do
    local shortage, rows = decoder:shortage(room), decoder.rows
    if not shortage then
      return decoder
    end
    decoder:close()
    if rows == 1 and chunk == LEAST_CHUNK then
      return nil, shortage
    end
    chunk = rows == 1 and chunk // 2 or chunk
    decoder = Decoder.new(model, job, math.max(rows * 3 // 4, 1), chunk)
  end
end

function Decoder:allocate()
  core.release_arenas() -- a training step's may be larger than ours, and in the cache's way
  for _, tensor in ipairs(self.cache.tensors) do
    ops.apply("fill", {}, { shape = tensor.shape, into = { tensor:allocate() } })
  end
  for device, bytes in pairs(self.program:arenas(self.micro_batches)) do -- as planned, at once
    if not devices.is_remote(device) then
      core.reserve_arena(device, bytes)
    end
  end
end

function Decoder:close()
  self.program:close()
  for _, tensor in ipairs(self.cache.tensors) do
    tensor:close()
  end
end
Decoder.__close = Decoder.close

return Decoder
