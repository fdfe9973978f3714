-- The figures that npp.evaluate gives for each head, gathered batch by batch.
local classes = require "npp.metrics.classes"
local rows = require "npp.data.rows"
local spans = require "npp.metrics.spans"

---@class npp.Scorer
---@field names string[] of its figures
---@field add fun(prediction: any, label: any, row: npp.Row)
---@field figures fun(): number ... in the order of the names

---@type table<string, fun(config: table): npp.Scorer>
local scorers = {}

---@param config table
---@return npp.Scorer
local function single_label(config)
  local tally = classes.tally()
  return {
    names = { "accuracy", "f1", "matthews_correlation" },
    add = function(logits, label)
      tally:compare(classes.best(logits), label)
    end,
    figures = function()
      local f1 = config.num_labels == 2 and tally:f1(1) or tally:macro_f1(config.num_labels)
      return (tally:micro()), f1, tally:matthews()
    end,
  }
end

---@return npp.Scorer
local function multi_label()
  local tally, hits, count = classes.tally(), 0, 0
  return {
    names = { "accuracy", "precision", "recall", "f1" },
    add = function(logits, label)
      local is_right = true
      for class, value in ipairs(type(label) == "table" and label or { label }) do
        tally:note(class, logits[class] > 0, value >= 0.5)
        is_right = is_right and (logits[class] > 0) == (value >= 0.5)
      end
      hits, count = hits + (is_right and 1 or 0), count + 1
    end,
    figures = function()
      return classes.share(hits, count), tally:micro()
    end,
  }
end

---With several outputs, each figure is the mean of theirs.
---@param config table
---@return npp.Scorer
local function regression(config)
  local found, wanted, outputs = {}, {}, config.num_labels
  for i = 1, outputs do
    found[i], wanted[i] = {}, {}
  end
  return {
    names = { "mse", "mae", "pearson", "spearmanr" },
    add = function(values, label)
      for i, value in ipairs(type(label) == "table" and label or { label }) do
        table.insert(found[i], values[i])
        table.insert(wanted[i], value)
      end
    end,
    figures = function()
      local squares, sizes, pearson, spearman = 0, 0, 0, 0
      for i, xs in ipairs(found) do
        for row, x in ipairs(xs) do
          local miss = math.abs(x - wanted[i][row])
          squares, sizes = squares + miss * miss / #xs, sizes + miss / #xs
        end
        pearson = pearson + classes.pearson(xs, wanted[i])
        spearman = spearman + classes.pearson(classes.ranks(xs), classes.ranks(wanted[i]))
      end
      return squares / outputs, sizes / outputs, pearson / outputs, spearman / outputs
    end,
  }
end

function scorers.classes(config)
  local kinds = { regression = regression, multi_label_classification = multi_label }
  return (kinds[config.problem_type] or single_label)(config)
end

---How often a picture's likeliest text in its batch is its own, and the reverse.
function scorers.retrieval()
  local texts, images, count = 0, 0, 0
  return {
    names = { "image_to_text_accuracy", "text_to_image_accuracy" },
    add = function(best, own)
      texts, images = texts + (best.text == own and 1 or 0), images + (best.image == own and 1 or 0)
      count = count + 1
    end,
    figures = function()
      return classes.share(texts, count), classes.share(images, count)
    end,
  }
end

---Intersection over union: of all the pixels together, and the mean of the pictures' own.
function scorers.overlap()
  local both, either, shares, count = 0, 0, 0, 0
  return {
    names = { "iou", "mean_iou" },
    add = function(pixels)
      both, either, count = both + pixels.intersection, either + pixels.union, count + 1
      shares = shares + (pixels.union > 0 and pixels.intersection / pixels.union or 1)
    end,
    figures = function()
      return either > 0 and both / either or 1, classes.share(shares, count)
    end,
  }
end

function scorers.matches()
  local tally = classes.tally()
  return {
    names = { "accuracy", "f1" },
    add = function(logits, label)
      tally:compare(logits[2] and classes.best(logits) or logits[1] > 0 and 1 or 0, label)
    end,
    figures = function()
      return (tally:micro()), tally:f1(1)
    end,
  }
end

---VQA's accuracy: the mean score of the likeliest answers.
function scorers.scored_answers()
  local total, count = 0, 0
  return {
    names = { "accuracy" },
    add = function(logits, scores)
      total, count = total + scores[classes.best(logits) + 1], count + 1
    end,
    figures = function()
      return classes.share(total, count)
    end,
  }
end

function scorers.choices()
  local hits, count = 0, 0
  return {
    names = { "accuracy" },
    add = function(logits, label)
      hits, count = hits + (classes.best(logits) == label and 1 or 0), count + 1
    end,
    figures = function()
      return classes.share(hits, count)
    end,
  }
end

---@param config table
---@param ids integer[]
---@return table<string, true> entities
local function entities_of(config, ids)
  local tags, entities = {}, {}
  for i, id in ipairs(ids) do
    tags[i] = config.id2label[tostring(id)]
  end
  for _, entity in ipairs(spans.entities(tags)) do
    entities[("%d %d %s"):format(entity.first, entity.last, entity.kind)] = true
  end
  return entities
end

function scorers.tags(config)
  local tokens, entities = classes.tally(), classes.tally()
  return {
    names = { "accuracy", "precision", "recall", "f1" },
    add = function(ids, labels)
      for i, label in ipairs(labels) do
        tokens:compare(ids[i], label)
      end
      local found, wanted = entities_of(config, ids), entities_of(config, labels)
      for entity in pairs(found) do
        entities:note(0, true, wanted[entity] or false)
      end
      for entity in pairs(wanted) do
        entities:note(0, false, not found[entity])
      end
    end,
    figures = function()
      return (tokens:micro()), entities:micro()
    end,
  }
end

---A row that came as tokens has no text, and is scored on its ids.
---@param logits table
---@param label integer[]
---@param row npp.Row
---@return number exact
---@return number f1
local function score_tokens(logits, label, row)
  local ids =
    rows.plain({ input_ids = row.input_ids, attention_mask = row.attention_mask }, "").input_ids
  local _, start, stop = spans.best(logits, 1, #ids, spans.LONGEST_ANSWER)
  local found = table.move(ids, start or 1, stop or 0, 1, {})
  return spans.overlap(found, table.move(ids, label[1] + 1, label[2] + 1, 1, {}))
end

---"No answer" is a candidate only if some question has none, as in SQuAD 2.
function scorers.answers()
  local order, by_question, allows_none, exact, f1, count = {}, {}, false, 0, 0, 0
  local function note(is_exact, overlap)
    exact, f1, count = exact + is_exact, f1 + overlap, count + 1
  end
  return {
    names = { "exact_match", "f1" },
    add = function(logits, label, row)
      local window = row.window
      if not window then
        return note(score_tokens(logits, label, row))
      end
      local earlier = by_question[window.question]
      local answer = spans.improve(earlier, window, logits, spans.LONGEST_ANSWER)
      order[#order + 1], by_question[window.question] = not earlier and answer or nil, answer
      answer.wanted, allows_none = window.answers, allows_none or #window.answers == 0
    end,
    figures = function()
      for _, answer in ipairs(order) do
        local text = allows_none and answer.null > answer.score and "" or answer.text
        local found, best_exact, best_f1 = spans.words(text), 0, 0
        for _, wanted in ipairs(answer.wanted[1] and answer.wanted or { "" }) do
          local is_exact, overlap = spans.overlap(found, spans.words(wanted))
          best_exact, best_f1 = math.max(best_exact, is_exact), math.max(best_f1, overlap)
        end
        note(best_exact, best_f1)
      end
      return classes.share(exact, count), classes.share(f1, count)
    end,
  }
end

return scorers
