-- How long a device takes for each kind of work in src/graph/profile.h. Choices rest on nominal
-- rates, which follow from what a device is and never from a clock: the same job on the same
-- devices is then always split in the same way.
local core = require "npp.core"
local devices = require "npp.devices"

---Seconds for one of each kind of work, and for these:
---@class npp.Rates
---@field action number starting one stage's part of one micro-batch
---@field link number a byte to the next device
---@field cpu number a byte of weights from host memory
---@field disk number a byte of weights from the spill file
---@field [string] number

local rates = {}

rates.KINDS = { "products", "weights", "thin", "attention", "elements", "launches" }

-- A typical GPU of each architecture: its published 16-bit TFLOP/s with f32 sums, its GB/s, and its
-- multiprocessors. One with more of those is taken to be faster in proportion.
local GPUS = {
  { architecture = 75, tflops = 54, bandwidth = 616, multiprocessors = 68 }, -- RTX 2080 Ti
  { architecture = 80, tflops = 312, bandwidth = 1555, multiprocessors = 108 }, -- A100
  { architecture = 86, tflops = 71, bandwidth = 936, multiprocessors = 82 }, -- RTX 3090
  { architecture = 89, tflops = 165, bandwidth = 1008, multiprocessors = 128 }, -- RTX 4090
  { architecture = 90, tflops = 989, bandwidth = 3350, multiprocessors = 132 }, -- H100
  { architecture = 120, tflops = 209, bandwidth = 1792, multiprocessors = 170 }, -- RTX 5090
}
local SHARE_OF_PEAK = 0.6
local DISK_BYTES_PER_SECOND = 2e9

---@param device npp.core.Device
---@param compute string
---@param tflops number?
---@return npp.Rates
local function gpu(device, compute, tflops)
  local architecture, like = tonumber(device.description:match "sm_(%d+)") or 0, GPUS[1]
  for _, known in ipairs(GPUS) do
    like = known.architecture <= architecture and known or like
  end
  local scale = tflops and tflops / like.tflops
    or device.threads > 0 and device.threads / like.multiprocessors
    or 1
  local product = (compute == "f32" and 4 or 1) * 2e-12 / (SHARE_OF_PEAK * scale * like.tflops)
  local byte = 1e-9 / (SHARE_OF_PEAK * scale * like.bandwidth)
  return {
    products = product,
    weights = 3 * byte, -- codes are read, and written again in the compute type
    thin = byte / 8,
    attention = 2 * product,
    elements = 3 * byte,
    launches = 4e-6,
    action = 2e-5,
    link = 1e-10,
    cpu = 1e-10,
    disk = 1 / DISK_BYTES_PER_SECOND,
  }
end

---The figures for a thread are those of a Zen 5 core.
---@param threads number
---@param is_bf16 boolean whether the products run in bf16 arithmetic
---@param tflops number?
---@return npp.Rates
local function cpu(threads, is_bf16, tflops)
  local nominal = (is_bf16 and 1.9e11 or 0.85e11) * threads
  local product = 1 / (tflops and SHARE_OF_PEAK * tflops * 0.5e12 or nominal)
  local core_time = product * nominal / threads
  return {
    products = product,
    weights = 1.1e-10 * core_time,
    thin = 1.2e-11 * core_time,
    attention = 1.6 * product,
    elements = 0.7e-10 * core_time,
    launches = 1e-6,
    action = 1e-5,
    link = 1e-10,
    cpu = 1e-10,
    disk = 1 / DISK_BYTES_PER_SECOND,
  }
end

---@param model npp.Model
---@param name string
---@param sharing string[] the devices of the run; those of the CPU divide its cores
---@return npp.Rates
function rates.nominal(model, name, sharing)
  local device, tflops = core.device(name), devices.traits(model.devices, name).tflops
  if devices.kind(name) == "cuda" then
    return gpu(device, model.dtype, tflops)
  end
  local is_bf16 = model.dtype == "bf16" and device.compute == "bf16"
  return cpu(device.threads / devices.sharers(name, sharing), is_bf16, tflops)
end

---@param rate npp.Rates
---@param work table<string, number>
---@param length number of the row that a typical token is in; it sees half of it
---@return number seconds
function rates.seconds(rate, work, length)
  local seconds = 0
  for _, kind in ipairs(rates.KINDS) do
    seconds = seconds + rate[kind] * work[kind] * (kind == "attention" and length / 2 or 1)
  end
  return seconds
end

---Weights arrive while earlier layers compute, so the slower of the two sets the pace.
---@param computing number seconds
---@param streaming number seconds
---@return number seconds
function rates.overlapped(computing, streaming)
  return math.max(computing, streaming) + 0.1 * math.min(computing, streaming)
end

return rates
