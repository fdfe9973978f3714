-- What LUKE's classifiers of entities share. Their labels and losses are those of a sequence.
local entities = require "npp.data.entities"
local errors = require "npp.errors"
local inputs = require "npp.tasks.inputs"
local rows = require "npp.data.rows"
local sequences = require "npp.tasks.sequence_classification"
local tables = require "npp.tables"

---@class npp.Task
---@field features? (fun(part: npp.Part, target: integer): integer)[] the tokens whose hidden states
---  an entity head reads for a target

---@class npp.EntityTask
---@field name string
---@field features (fun(part: npp.Part, target: integer): integer)[]
---@field count? integer entities that a row's one label is about; without it each has a label

local SAMPLE_SPANS = 32 -- the tokenizer's usual `max_entity_length`

---Notes each entity's first and last token, from 1.
---@param row npp.Row
---@param skipped integer tokens of padding before it
local function read_bounds(row, skipped)
  for key, name in pairs { first = "entity_start_positions", last = "entity_end_positions" } do
    local list = entities.field(row, name, row.place)
      or row.entities[1] and errors.raise("%s has no '%s'", row.place, name)
      or {}
    for _, entity in ipairs(row.entities) do
      local value, what = list[entity.number], ("item %d of '%s'"):format(entity.number, name)
      value = math.type(value) and value - skipped or value
      entity[key] = inputs.check_id(value, row.word_count, row.place, what) + 1
    end
  end
end

---@param own npp.EntityTask
---@return npp.Task
return function(own)
  local function unlabelled(given, model, label)
    local row, skipped = inputs.read(given, model, label)
    row = row.is_sample and entities.sample(row, own.count or SAMPLE_SPANS) or row
    local part = inputs.part(model, row, {})
    local found = #part.row.entities
    if own.count and found < own.count then
      errors.raise("%s has %d 'entity_ids', and %s needs %d", row.place, found, own.name, own.count)
    elseif not own.count then
      read_bounds(part.row, skipped)
    end
    for i = 1, own.count and 1 or found do
      part.targets[i] = #row.input_ids + i
    end
    return { part }
  end

  local task = tables.merge(sequences, {
    name = own.name,
    features = own.features,
    data = "npp.data.heads.mentions",
    unlabelled = unlabelled,
    parts = function(given, model, label)
      local part = unlabelled(given, model, label)[1]
      local row, targets = part.row, {}
      errors.check(row.labels or row.is_sample, row.place .. " has no 'labels'")
      local labels = own.count and { row.labels } or entities.field(row, "labels", row.place)
      for i, token in ipairs(part.targets) do
        local value = labels and labels[own.count and 1 or row.entities[i].number]
        if value ~= rows.IGNORED then
          targets[#targets + 1] = token
          part.labels[#targets] = row.is_sample and 0
            or sequences.read_label(model, value, row.place)
        end
      end
      part.targets = targets
      return { part }
    end,
  })
  task.peft_type, task.predict = nil, own.count and task.predict or "spans"
  return task
end
