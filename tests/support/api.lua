-- The public API: the functions of `npp`, and the methods of what they return.
local members = require "npp.repl.members"
local npp = require "npp"
local tiny = require "support.tiny"

local api = {}

-- Returns the calls by name, each with its `fn` and a method's `owner`, and an object of each kind.
-- The caller closes the model.
function api.walk()
  local model, tokenizer = npp.load(tiny.with_tokenizer())
  tokenizer.chat_template = "{{ messages }}"
  local objects = {
    model = model:add_lora(),
    tokenizer = tokenizer,
    data = npp.data.from(tiny.rows(2)),
    tensor = npp.tensor { 1 },
    pipeline = npp.pipeline(model),
    optimizer = npp.optim.adamw(model:trainable()),
    plan = model:plan { max_length = 8 },
    hook = model:hook("lm_head", print),
    signals = npp.hold_signals(),
  }
  objects.signals:close()
  local calls = {}
  local function add(prefix, holder)
    for name, value in pairs(holder) do
      if type(value) == "function" then
        calls[prefix .. name] = { fn = value }
      elseif type(value) == "table" and holder == npp then
        add(prefix .. name .. ".", value)
      end
    end
  end
  add("npp.", npp)
  for noun, object in pairs(objects) do
    for _, name in ipairs(members.methods(object)) do
      calls[noun .. ":" .. name] = { fn = object[name], owner = object }
    end
  end
  return calls, objects
end

return api
