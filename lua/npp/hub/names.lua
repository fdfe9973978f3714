-- What may become part of a path or a URL. Names come from users, checkpoints and servers, and
-- none that passes these checks can lead out of the folder that it is joined to.
local names = {}

---@param name string
---@return boolean
local function is_word(name)
  return #name <= 128 and name:find "^[%w_][%w_.-]*$" ~= nil and not name:find "%.%."
end

---"owner/model" or "model". The cache writes the slash as "--", so a name cannot hold that.
---@param name string
---@return boolean
function names.is_model(name)
  local owner, model = name:match "^([^/]*)/(.*)$"
  return is_word(owner or name) and is_word(model or name) and not name:find "%-%-"
end

---A relative path that only descends: a file name, or a revision such as "refs/pr/3".
---@param path string
---@return boolean
function names.is_inner_path(path)
  return #path <= 1024 and not path:find "[%c\\]" and not ("/" .. path .. "/"):find "/%.?%.?/"
end

---@param path string a relative one
---@return string path without the "." and ".." that it can do without
function names.resolve(path)
  local parts = {}
  for part in path:gmatch "[^/]+" do
    if part == ".." and parts[1] and parts[#parts] ~= ".." then
      parts[#parts] = nil
    elseif part ~= "." then
      parts[#parts + 1] = part
    end
  end
  return table.concat(parts, "/")
end

---@param text string
---@return boolean
function names.is_commit(text)
  return #text == 40 and not text:find "[^0-9a-f]"
end

names.is_etag = is_word

return names
