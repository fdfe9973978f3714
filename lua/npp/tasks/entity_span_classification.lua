-- Each entity is a span of words with a class of its own, read from both its ends and from itself.
local function entity_of(part, target)
  return part.row.entities[part.targets[target] - part.row.word_count]
end

return require "npp.tasks.entities" {
  name = "entity_span_classification",
  features = {
    function(part, target)
      return entity_of(part, target).first
    end,
    function(part, target)
      return entity_of(part, target).last
    end,
    function(part, target)
      return part.targets[target]
    end,
  },
}
