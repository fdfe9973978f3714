-- A row's first entity has a class, or any number of them.
return require "npp.tasks.entities" {
  name = "entity_classification",
  count = 1,
  features = {
    function(part)
      return part.row.word_count + 1
    end,
  },
}
