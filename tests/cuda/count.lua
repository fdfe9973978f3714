-- Counts the kernels of one layer and the bytes that they move, at full size, on the double.
--
--   NPP_DOUBLE_DRY=1 NPP_DOUBLE_GPUS=90 NPP_DOUBLE_MEBIBYTES=80000 NPP_CUDA_PLUGIN=DOUBLE \
--     npplua tests/cuda/count.lua SHAPE...
package.path = "tests/?.lua;" .. package.path
local core = require "npp.core"
local cuda = require "cuda.support"
local json = require "npp.json"
local models = require "npp.models"
local npp = require "npp"
local shapes = require "npp.bench.shapes"
local shell = require "support.shell"
local steps = require "npp.check.steps"
local tables = require "npp.tables"

local MICRO_BATCHES, ROWS, LENGTH = 4, 2, 2048

-- A checkpoint of zeros, which takes no room on the disk.
local function write_empty(folder, config)
  local header, bytes = {}, 0
  for _, unit in ipairs(models.build(config).units) do
    for _, parameter in ipairs(unit.parameters) do
      local stop = bytes + core.size_of("bf16", parameter.shape)
      header[parameter.name] =
        { dtype = "BF16", shape = parameter.shape, data_offsets = { bytes, stop } }
      bytes = stop
    end
  end
  local file <close> = assert(io.open(folder .. "/model.safetensors", "wb"))
  assert(file:write(string.pack("<s8", json.encode(header))))
  assert(file:seek("cur", bytes - 1) and file:write "\0")
  json.write(folder .. "/config.json", config)
end

-- The kernels and bytes of a step on the plain path, and then those of a usual one.
local function count(shape, layers)
  local folder, rows = shell.scratch(), steps.rows(MICRO_BATCHES * ROWS, LENGTH, 1)
  local changes = { num_hidden_layers = layers, vocab_size = 256, tie_word_embeddings = false }
  write_empty(folder, tables.merge(assert(shapes.CONFIGS[shape], "no such shape"), changes))
  local model <close> = npp.load(folder, { quantize = "nf4" })
  model:add_lora { r = 16, lora_dropout = 0.05, target_modules = "all-linear" }
  model:load_weights()
  local counts = {}
  for _, is_plain in ipairs { true, false } do
    local pipeline <close> =
      npp.pipeline(model, { micro_batch_size = ROWS, max_dequantized = is_plain and 0 or nil })
    local before = cuda.state(0)
    npp.profile(function()
      pipeline:step(rows)
    end, { ops = is_plain })
    counts[#counts + 1] = cuda.state(0).launches - before.launches
    counts[#counts + 1] = (cuda.state(0).moved_bytes - before.moved_bytes) / 1e6
  end
  return counts
end

print "| shape | kernels, plain | MB, plain | kernels | MB |\n|---|---|---|---|---|"
for _, shape in ipairs(arg) do
  local one, cells = count(shape, 1), { shape }
  for i, two in ipairs(count(shape, 2)) do
    cells[i + 1] = ("%.0f"):format((two - one[i]) / MICRO_BATCHES)
  end
  print("| " .. table.concat(cells, " | ") .. " |")
end
