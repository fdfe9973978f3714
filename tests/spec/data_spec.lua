local expect = require "support.expect"
local npp = require "npp"
local tiny = require "support.tiny"

local tokenizer = require("npp.tokenizer").load "tests/fixtures/tokenizers/gpt2"

local function load(text, settings)
  settings = settings or {}
  settings.tokenizer = tokenizer
  return npp.data.load(tiny.file("rows.jsonl", text), settings)
end

local function ids_of(data)
  local ids = {}
  for i = 1, #data do
    ids[i] = data:row(i).input_ids
  end
  return ids
end

local function closed(text)
  local ids = tokenizer:encode(text)
  ids[#ids + 1] = tokenizer.eos_token_id
  return ids
end

describe("npp.data", function()
  local CLEAN = '{"quote": "one thing"}\n{"quote": "caf\\u00e9 null", "by": null}\n'

  for name, text in pairs {
    clean = CLEAN,
    ["with a byte order mark"] = "\239\187\191" .. CLEAN,
    ["with CRLF"] = CLEAN:gsub("\n", "\r\n"),
    ["with blank lines"] = "\n" .. CLEAN:gsub("\n", "\n \n"),
    ["with no final newline"] = CLEAN:sub(1, -2),
  } do
    it("reads a file " .. name, function()
      assert.same(
        { closed "one thing", closed "café null" },
        ids_of(load(text, { text = "quote" }))
      )
    end)
  end

  it("adds one EOS, and none to a row that is cut", function()
    local ids = closed "one thing and another"
    assert.same({ ids }, ids_of(load '{"text": "one thing and another<|endoftext|>"}'))
    local cut = load('{"text": "one thing and another"}', { max_length = 3 })
    assert.same({ { ids[1], ids[2], ids[3] } }, ids_of(cut))
  end)

  it("passes tokenized rows through, without their padding", function()
    local row = load(
      '{"input_ids": [9, 5, 6, 9], "labels": [9, -100, 6, 9], '
        .. '"attention_mask": [0, 1, 1, 0], "w": 2}'
    ):row(1)
    assert.same({ { 5, 6 }, { -100, 6 }, 2 }, { row.input_ids, row.labels, row.w })
  end)

  it("gives every row once in its batches, in an order that the seed fixes", function()
    local data = npp.data.from(tiny.rows(10))
    local function order(settings)
      local places, sizes = {}, {}
      for batch in data:batches(4, settings) do
        sizes[#sizes + 1] = #batch
        for _, row in ipairs(batch) do
          places[#places + 1] = tonumber(row.place:match "%d+")
        end
      end
      assert.same({ 4, 4, 2 }, sizes)
      return places
    end
    local shuffled = order { shuffle = true, seed = 1 }
    assert.same(shuffled, order { shuffle = true, seed = 1 })
    assert.not_same(shuffled, order { shuffle = true, seed = 2 })
    table.sort(shuffled)
    assert.same(order(), shuffled)
    local rest, held_out = data:split(3)
    assert.same({ 7, 3 }, { #rest, #held_out })
  end)

  for message, line in pairs {
    ["invalid JSON"] = '{"text": "open',
    ["expected JSON"] = '"bare text"',
    ["'text' is missing or null; the row has: quote"] = '{"quote": "a", "text": null}',
    ["'text' must be text, not 5.5"] = '{"text": 5.5}',
    ["item 2 of 'input_ids' is 1.5"] = '{"input_ids": [1, 1.5]}',
    ["'input_ids' must be a list"] = '{"input_ids": "1 2"}',
    ["'attention_mask' must be 1s"] = '{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}',
    ["item 1 of 'labels' is null"] = '{"input_ids": [1, 2], "labels": [null, 2]}',
  } do
    it("names a bad line: " .. message, function()
      expect.failure(function()
        load('{"text": "fine"}\n\n' .. line)
      end, "rows.jsonl, line 3", message)
    end)
  end

  it("names a file that is absent, empty or not UTF-8", function()
    expect.failure(function()
      npp.data.load "absent.jsonl"
    end, "absent.jsonl: No such file")
    expect.failure(function()
      load "\n"
    end, "rows.jsonl has no rows")
    expect.failure(function()
      load "\255\254{\0"
    end, "rows.jsonl, line 1")
    expect.failure(function()
      load '{"text": "caf\233"}'
    end, "rows.jsonl, line 1", "0xe9")
  end)

  it("names a row that the model cannot take, before training", function()
    local data = load '{"input_ids": [1, 2]}\n{"input_ids": [1, 900]}'
    expect.failure(function()
      npp.train { model = tiny.adapted "llama", data = data }
    end, "rows.jsonl, line 2: item 2 of 'input_ids' is 900")
  end)
end)
