-- The inside of a process that manual_spec.lua starts for a listing or a command of the manual.
local npp = require "npp"

local listing = {}

local STEPS = 2

-- Cuts every run short.
function listing.shorten()
  for _, name in ipairs { "train", "dpo", "train_reward", "ppo", "grpo", "sweep" } do
    local call = npp[name]
    npp[name] = function(options)
      options.max_steps = STEPS
      return call(options)
    end
  end
end

-- Ends a subcommand as soon as its own parser has accepted the command line.
function listing.only_parse()
  local Parser = getmetatable(require "argparse"())
  local parse = Parser.parse
  function Parser.parse(...)
    parse(...)
    os.exit(0, true)
  end
end

-- What an excerpt may take for granted. Each is made when it is first read.
local GIVEN = {
  npp = function()
    return npp
  end,
  name = function()
    return "base"
  end,
  model = function(given, code)
    local model = npp.load(given.name)
    return code:find "add_lora" and model or model:add_lora { r = 2 }
  end,
  tokenizer = function(given)
    return given.model.tokenizer
  end,
  data = function(given)
    return npp.data.load("rows.jsonl", { tokenizer = given.tokenizer })
  end,
  held_out = function(given)
    return (select(2, given.data:split(2)))
  end,
  batch = function(given)
    return { given.data:row(1), given.data:row(2) }
  end,
  pipeline = function(given)
    return npp.pipeline(given.model)
  end,
  optimizer = function(given)
    return npp.optim.adamw(given.model:trainable())
  end,
}

-- Runs a file. One that requires npp is a whole script, and is given nothing. In either kind, to
-- read an unknown global is an error.
function listing.run(path, title)
  local code = require("npp.files").read(path)
  local is_excerpt = not code:find 'require "npp"'
  local globals = setmetatable({}, {
    __index = function(given, name)
      local make = is_excerpt and GIVEN[name]
      given[name] = make and make(given, code) or _G[name] or error("nothing is called " .. name, 2)
      return given[name]
    end,
  })
  assert(load(code, "=" .. title, "t", globals))()
end

return listing
