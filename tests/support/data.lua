-- What the specs of npp.data share.
local npp = require "npp"
local tiny = require "support.tiny"

local data = {}

function data.tokenizer(name)
  return require("npp.tokenizer").load("tests/fixtures/tokenizers/" .. name)
end

data.gpt2 = data.tokenizer "gpt2"

function data.load(name, text, settings)
  settings = settings or {}
  settings.tokenizer = settings.tokenizer or data.gpt2
  return npp.data.load(tiny.file(name, text), settings)
end

-- One field of each row.
function data.column(set, name)
  local values = {}
  for i = 1, #set do
    values[i] = set:row(i)[name] or false
  end
  return values
end

-- What a model would be given.
function data.tokens(set)
  return { data.column(set, "input_ids"), data.column(set, "labels") }
end

-- The same for records that are written in Lua.
function data.expected(records, settings)
  settings = settings or {}
  settings.tokenizer = settings.tokenizer or data.gpt2
  return data.tokens(npp.data.from(records, settings))
end

return data
