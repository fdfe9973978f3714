-- The relation between a row's first two entities has a class, or any number of them.
return require "npp.tasks.entities" {
  name = "entity_pair_classification",
  count = 2,
  features = {
    function(part)
      return part.row.word_count + 1
    end,
    function(part)
      return part.row.word_count + 2
    end,
  },
}
