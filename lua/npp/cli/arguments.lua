-- What the subcommands give argparse: converters for their options, and a way to refuse them.
local arguments = {}

---@param least integer
---@return fun(text: string): integer?, string?
function arguments.count(least)
  return function(text)
    local count = math.tointeger(tonumber(text))
    return count and count >= least and count or nil,
      ("'%s' is not a whole number of at least %d"):format(text, least)
  end
end

---@param text string with commas between its items
---@return string[]
function arguments.list(text)
  local items = {}
  for item in text:gmatch "[^,]+" do
    items[#items + 1] = item
  end
  return items
end

---A parser's `error` method: shows the usage and the problem, and ends with status 2.
---@param parser table
---@param problem string
function arguments.refuse(parser, problem)
  io.stderr:write(parser:get_usage(), "\nnpplua: ", problem, "\n")
  os.exit(2, true)
end

return arguments
