-- Real text for a benchmark: rows of very different lengths, which the Python stack must pad.
local files = require "npp.files"
local json = require "npp.json"
local npp = require "npp"

local fortunes = { BATCH = 16, LENGTH = 256 }

local PATHS = { "/usr/share/games/fortunes/wisdom", "/usr/share/games/fortunes/literature" }
local TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct" -- its ids suit every shape

---@param model string
---@return npp.Tokenizer tokenizer its own, if it has one
local function tokenizer_of(model)
  return select(2, npp.load(model, { weights = false }))
    or select(2, npp.load(TOKENIZER, { weights = false }))
end

---Writes the first batches of a shuffled epoch, as a job's `batches`.
---@param model string
---@param steps integer
---@param path string
---@return number padding the share of the timed batches that it would be
function fortunes.write(model, steps, path)
  local texts = {}
  for _, file in ipairs(PATHS) do
    for text in files.read(file):gmatch "(.-)\n%%\n" do
      texts[#texts + 1] = text
    end
  end
  local data =
    npp.data.from(texts, { tokenizer = tokenizer_of(model), max_length = fortunes.LENGTH })
  local batches, real, padded = {}, 0, 0
  for batch in data:batches(fortunes.BATCH, { shuffle = true }) do
    local rows, tokens, longest = {}, 0, 0
    for i, row in ipairs(batch) do
      rows[i], tokens = row.input_ids, tokens + #row.input_ids
      longest = math.max(longest, #row.input_ids)
    end
    if batches[1] then
      real, padded = real + tokens, padded + longest * #rows
    end
    batches[#batches + 1] = rows
    if #batches == steps then
      break
    end
  end
  json.write(path, batches)
  return 1 - real / padded
end

return fortunes
