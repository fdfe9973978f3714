-- Runs a few ops as one step, outside any model's. What lies between them stays in the arena, and
-- no gradient passes through.
local Graph = require "npp.graph"
local scope = require "npp.scope"

local compute = {}

---@param device string
---@param body fun(): npp.Tensor records the ops; it gives the result of the last
---@return npp.Tensor result with memory of its own
function compute.run(device, body)
  local graph <close> = Graph.new(device)
  local result = graph:keep(graph:record(body))
  local _ <close> = scope.on_exit(function(problem)
    if problem then
      result:close()
    end
  end)
  local program <close> = graph:compile()
  result:allocate()
  program:run(nil, { atomic = true })
  return result
end

---A list of integers as a value of the step that is being recorded.
---@param list integer[]
---@return npp.Tensor i32
function compute.indices(list)
  return assert(Graph.current):input(
    "list " .. table.concat(list, " "),
    "i32",
    { #list },
    function()
      return list
    end
  )
end

---@param first integer
---@param count integer
---@return npp.Tensor i32 `count` integers from `first` on
function compute.range(first, count)
  local name, list = ("%d from %d"):format(count, first), {}
  return assert(Graph.current):input(name, "i32", { count }, function()
    for i = #list + 1, count do
      list[i] = first + i - 1
    end
    return list
  end)
end

return compute
