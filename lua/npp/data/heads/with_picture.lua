-- Makes a preparer whose records name a picture beside their text.
local Base = require "npp.data.heads.base"
local named_files = require "npp.data.named_files"
local tables = require "npp.tables"

---@param row npp.Row
---@param field string
---@return integer
local function size_of(row, field)
  local value = row[field]
  if field:find "_values$" or field == "flattened_patches" then
    local picture = { pixel_values = value }
    return named_files.measure(picture) or 0
  end
  return type(value) == "table" and #value or 0
end

---@param data npp.Dataset
---@param groups string[][]
---@param count integer
---@return { size: integer, index: integer }[][] largest rows, by the first field of each group
local function rank(data, groups, count)
  local ranked = {}
  for index = 1, #data do
    local row = data:row(index)
    for i, group in ipairs(groups) do
      local best = ranked[i] or {}
      ranked[i], best[#best + 1] = best, { size = size_of(row, group[1]), index = index }
      if #best > 2 * count + 64 or index == #data then
        table.sort(best, function(a, b)
          return a.size > b.size or a.size == b.size and a.index < b.index
        end)
        ranked[i] = table.move(best, 1, count, 1, {})
      end
    end
  end
  return ranked
end

---No batch needs more than one in which the longest texts have the largest pictures.
---@param data npp.Dataset
---@param count integer
---@return npp.Row[]
local function longest(data, count)
  local groups = { { "input_ids" }, { "pixel_values" }, { "second_pixel_values" } }
  if (data.preparer.settings.config or {}).is_encoder_decoder then
    groups[3] = { "labels", "decoder_input_ids", "decoder_attention_mask" }
    groups[4] = { "flattened_patches" }
  end
  local ranked, batch = rank(data, groups, count), {}
  for place, text in ipairs(ranked[1]) do
    batch[place] = data:row(text.index)
    for i = 2, #groups do
      local other = data:row(ranked[i][place].index)
      for _, field in ipairs(groups[i]) do
        batch[place][field] = other[field]
      end
    end
  end
  return batch
end

---@param description table or the class of a text task's preparer
---@return table class
return function(description)
  return Base.extend(tables.merge({ media = { image = "image" }, longest = longest }, description))
end
