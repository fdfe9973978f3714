-- Making plain tables from others.
local tables = {}

---A new table with the fields of all, the later ones winning. Of one table, a shallow copy.
---@param ... table
---@return table
function tables.merge(...)
  local merged = {}
  for _, fields in ipairs { ... } do
    for name, value in pairs(fields) do
      merged[name] = value
    end
  end
  return merged
end

---@generic T
---@param list T[]
---@return table<T, true>
function tables.set(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

---@param lists any[][]
---@return any[] list a new one, with the items of each in turn
function tables.flatten(lists)
  local all = {}
  for _, list in ipairs(lists) do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

return tables
