-- The entities of a row, in LUKE's input names. As the model reads a row they follow its words as
-- more tokens, so that a target may be either.
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"
local tables = require "npp.tables"

local entities = {}

---@class npp.Entity
---@field number integer its place in the row's lists, from 1
---@field id integer
---@field type integer
---@field positions integer[] of the words that mention it, from 0
---@field label? integer the id that is to be predicted for it

---@class npp.Row
---@field word_count? integer of the `input_ids`, in a row as LUKE reads it
---@field entities? any[] there, the `npp.Entity` of each of the others

local IS_PRESENT = { [0] = false, [1] = true, [false] = false, [true] = true }

---A list with an item for each entity. A multiple choice has one for each choice.
---@param row npp.Row
---@param name string
---@param label string
---@return any[]?
function entities.field(row, name, label)
  local function own(field)
    local list = row[field]
    return row.choice_number and type(list) == "table" and (list[row.choice_number] or false)
      or list
  end
  local list, ids = own(name), own "entity_ids" or {}
  if list ~= nil and (type(list) ~= "table" or type(ids) ~= "table" or #list ~= #ids) then
    errors.raise("%s: '%s' must be a list with an item for each of the 'entity_ids'", label, name)
  end
  return list
end

---@param given any
---@param limit integer
---@param label string
---@param what string
---@return integer[]
local function read_positions(given, limit, label, what)
  local positions = {}
  if type(given) ~= "table" then
    errors.raise(
      "%s: %s must be a list of token positions, not %s",
      label,
      what,
      errors.show(given)
    )
  end
  for _, position in ipairs(given) do
    if position ~= -1 then
      positions[#positions + 1] = inputs.check_id(position, limit, label, "a position in " .. what)
    end
  end
  return positions
end

---@param row npp.Row
---@param config table
---@param label string
---@return npp.Entity[] those that are not padding
local function read_entities(row, config, label)
  local function field(name)
    return entities.field(row, name, label)
  end
  local ids, positions = field "entity_ids" or {}, field "entity_position_ids"
  local mask, types = field "entity_attention_mask", field "entity_token_type_ids"
  local labels, list = field "entity_labels", {}
  errors.check(positions or #ids == 0, label .. " has 'entity_ids' but no 'entity_position_ids'")
  for number, id in ipairs(ids) do
    local function item(name)
      return ("item %d of '%s'"):format(number, name)
    end
    local function check(value, count, name)
      return inputs.check_id(value, count, label, item(name))
    end
    if mask and IS_PRESENT[mask[number]] == nil then
      errors.raise("%s: %s is not 0 or 1", label, item "entity_attention_mask")
    elseif not mask or IS_PRESENT[mask[number]] then
      local wanted, limit = labels and labels[number], config.max_position_embeddings
      list[#list + 1] = {
        number = number,
        id = check(id, config.entity_vocab_size, "entity_ids"),
        type = check(types and types[number] or 0, config.type_vocab_size, "entity_token_type_ids"),
        positions = read_positions(
          assert(positions)[number],
          limit,
          label,
          item "entity_position_ids"
        ),
        label = wanted
            and wanted ~= rows.IGNORED
            and check(wanted, config.entity_vocab_size, "entity_labels")
          or nil,
      }
    end
  end
  return list
end

---net.read_row
---@param config table
---@param row npp.Row
---@param label string
---@return npp.Row
function entities.read_row(config, row, label)
  local words, list = #row.input_ids, read_entities(row, config, label)
  local ids = table.move(row.input_ids, 1, words, 1, {})
  table.move(rows.filled(#list, config.pad_token_id), 1, #list, words + 1, ids)
  return tables.merge(row, { input_ids = ids, word_count = words, entities = list })
end

---Gives a row that stands in for real ones some entities, each mentioned by its first word.
---@param row npp.Row
---@param count integer
---@return npp.Row
function entities.sample(row, count)
  local zeros, positions = rows.filled(count, 0), {}
  for i = 1, count do
    positions[i] = { 0 }
  end
  return tables.merge(row, {
    entity_ids = zeros,
    entity_position_ids = positions,
    entity_start_positions = zeros,
    entity_end_positions = zeros,
  })
end

return entities
