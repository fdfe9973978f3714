-- Measures how preparation and shuffled training scale with a file's size:
--   build/npplua tests/real/large_data.lua TOKENIZER FOLDER [MEGABYTES [FORMAT...]]
-- For each format it writes a file of that size (default 1000) and one of a tenth into FOLDER, and
-- runs each in a new process. It fails past 11 times the processor time, or past 300 MB.
package.path = "tests/?.lua;" .. package.path
local core = require "npp.core"
local files = require "npp.files"
local json = require "npp.json"
local npp = require "npp"
local shell = require "support.shell"

local MOST_RATIO, MOST_BYTES = 11, 300e6
local LAYOUTS = {
  jsonl = { "", "\n", "\n" },
  json = { "[", ",", "]" },
  csv = { "prompt,completion,weight\n", "\n", "\n" },
}

local function measure(tokenizer_name, path)
  local tokenizer = require("npp.tokenizer").load(tokenizer_name)
  local started = os.clock()
  local data = npp.data.load(path, { tokenizer = tokenizer, max_length = 512, disable_tqdm = true })
  local result = { rows = #data, seconds = os.clock() - started }
  result.prepared_bytes = core.peak_resident_bytes()

  local folder = shell.scratch()
  require("npp.bench.shapes").write(folder, {
    model_type = "llama",
    vocab_size = tokenizer.vocab_size,
    hidden_size = 32,
    intermediate_size = 64,
    num_hidden_layers = 2,
    num_attention_heads = 2,
  })
  local model = npp.load(folder):add_lora { r = 4 }
  local output = shell.scratch()
  npp.train { model = model, data = data, max_steps = 20, output_dir = output, disable_tqdm = true }
  for _ in data:batches(8, { shuffle = true }) do -- the rest of an epoch, without the model
    core.check_interrupt()
  end
  result.trained_bytes = core.peak_resident_bytes()
  print(json.encode(result))
end

-- Rows of about a kilobyte, from the prose of these docs.
local function write(path, format, bytes)
  local words, layout = {}, LAYOUTS[format]
  for word in (files.read "docs/architecture.md" .. files.read "docs/cpu.md"):gmatch "%S+" do
    words[#words + 1] = word
  end
  local function text(count)
    local first = math.random(#words - count)
    local chosen = table.concat(words, " ", first, first + count) .. " " .. math.random(1e6)
    return format == "csv" and '"' .. chosen:gsub('"', '""') .. '"' or json.encode(chosen)
  end
  local row = format == "csv" and "%s,%s,%d" or '{"prompt": %s, "completion": %s, "weight": %d}'
  local file <close> = assert(io.open(path, "wb"))
  math.randomseed(1)
  local before, written = layout[1], 0
  while written < bytes do
    local line = before .. row:format(text(math.random(100)), text(math.random(200)), written % 3)
    assert(file:write(line))
    before, written = layout[2], written + #line
  end
  assert(file:write(layout[3]))
end

if arg[1] == "--measure" then
  return measure(arg[2], arg[3])
end

local megabytes, passed = tonumber(arg[3] or 1000), true
for _, format in ipairs(arg[4] and { table.unpack(arg, 4) } or { "jsonl", "json", "csv" }) do
  local path, results = ("%s/large.%s"):format(arg[2], format), {}
  for i, size in ipairs { megabytes / 10, megabytes } do
    write(path, format, size * 1e6)
    local words = { shell.npplua, arg[0], "--measure", shell.quote(arg[1]), shell.quote(path) }
    local output, status = shell.run(table.concat(words, " "))
    os.remove(path)
    assert(status == 0, output)
    local result = json.decode(output:match "[^\n]*\n$", "the result")
    local text = "%-5s %5.0f MB, %7d rows: %6.1f s; peak %3.0f MB prepared, %3.0f MB trained"
    local prepared, trained = result.prepared_bytes / 1e6, result.trained_bytes / 1e6
    print(text:format(format, size, result.rows, result.seconds, prepared, trained))
    results[i], passed = result, passed and result.trained_bytes < MOST_BYTES
  end
  local ratio = results[2].seconds / results[1].seconds
  print(("%-5s ten times the rows take %.1f times as long"):format(format, ratio))
  passed = passed and ratio <= MOST_RATIO
end
os.exit(passed, true)
