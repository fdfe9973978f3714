-- Which files a data set's name stands for: a file, a list of files, a folder, or a data set on the
-- Hub. The files of a split are chosen much as the `datasets` library chooses them.
local core = require "npp.core"
local errors = require "npp.errors"
local files = require "npp.files"
local folders = require "npp.data.folders"
local formats = require "npp.data.formats"
local hub = require "npp.hub"
local names = require "npp.hub.names"

local sources = {}

-- The words that tell a file's split, in its name or its folder's.
local SPLIT_OF_WORD = {
  train = "train",
  training = "train",
  validation = "validation",
  valid = "validation",
  val = "validation",
  dev = "validation",
  test = "test",
  testing = "test",
  eval = "test",
  evaluation = "test",
}
local NOT_DATA = {
  ["dataset_infos.json"] = true,
  ["dataset_info.json"] = true,
  ["dataset_dict.json"] = true,
  ["config.json"] = true,
  ["state.json"] = true,
  ["requirements.txt"] = true,
  ["license.txt"] = true,
  ["readme.txt"] = true,
}
-- Where a split has files in several formats, they are taken for copies of one another.
local PREFERENCE = { "parquet", "json", "csv", "tsv", "text" }

---@param value any
---@return any[]
local function as_list(value)
  return type(value) == "table" and value[1] ~= nil and value or { value }
end

local REGEX_OF = { ["*"] = "[^/]*", ["?"] = "[^/]", ["\1"] = ".*" }
REGEX_OF["\2"], REGEX_OF["\3"], REGEX_OF["\4"] = "[", "-", "]"

---A card may give the pattern, so it goes to the matcher whose work is bounded.
---@param glob string with `*`, `**`, `?` and `[a-z]`
---@param path string
---@return boolean
local function matches(glob, path)
  local regex = glob:gsub("^%./", ""):gsub("%*%*/?", "\1"):gsub("%[([^%]]+)%]", function(set)
    return "\2" .. set:gsub("%-", "\3") .. "\4"
  end)
  regex = regex:gsub("[][\\^$(){}|.+]", "\\%0"):gsub("[*?\1-\4]", REGEX_OF)
  local found, problem = core.regex_match(regex, path)
  if problem and glob ~= path then
    errors.raise("the pattern %s cannot be used: %s", errors.show(glob), problem)
  end
  return found or glob == path
end

---@param paths string[]
---@param globs any
---@param name string
---@return string[]
local function select_files(paths, globs, name)
  local chosen, seen = {}, {}
  for _, glob in ipairs(as_list(globs)) do
    local found = false
    for _, path in ipairs(paths) do
      if type(glob) == "string" and matches(glob, path) then
        chosen[#chosen + 1], seen[path], found = not seen[path] and path or nil, true, true
      end
    end
    if not found then
      errors.raise("%s has no file %s; %s", name, errors.show(glob), errors.suggest(glob, paths))
    end
  end
  return chosen
end

---@param path string
---@return string? format if it is a data file
local function format_of(path)
  local is_other = NOT_DATA[path:lower():match "[^/]*$"] or ("/" .. path):find "/[._]"
  return not is_other and formats.by_name(path) or nil
end

---Warns of data files that no split takes, unless one takes the same name in another format.
---@param paths string[]
---@param splits table<string, string[]>
---@param name string
local function warn_of_unused(paths, splits, name)
  local function stem(path)
    return (path:gsub("%.[Gg][Zz]$", ""):gsub("%.%w+$", ""))
  end
  local taken, unused = {}, {}
  for _, members in pairs(splits) do
    for _, path in ipairs(members) do
      taken[stem(path)] = true
    end
  end
  for _, path in ipairs(paths) do
    unused[#unused + 1] = format_of(path) and not taken[stem(path)] and path or nil
  end
  if unused[1] then
    local text = "%s: no split takes %s%s; the option 'data_files' chooses the files"
    errors.warn(text, name, unused[1], #unused > 1 and (" and %d more"):format(#unused - 1) or "")
  end
end

---@param paths string[]
---@return table<string, string[]> splits
local function splits_by_name(paths)
  local groups, unnamed = {}, {}
  for _, path in ipairs(paths) do
    local format, lower = format_of(path), path:lower()
    if format then
      local split = path:match "^data/([%w_]+)%-%d%d%d%d%d%-of%-%d%d%d%d%d"
      for word in lower:gmatch "%a+" do
        split = split or SPLIT_OF_WORD[word]
      end
      local group = split and (groups[split] or {}) or unnamed
      group[format] = group[format] or {}
      table.insert(group[format], path)
      if split then
        groups[split] = group
      end
    end
  end
  local splits = {}
  for split, group in pairs(next(groups) and groups or { train = unnamed }) do
    for _, format in ipairs(PREFERENCE) do
      splits[split] = splits[split] or group[format]
    end
  end
  return splits
end

---@param configs table[] from the data set's card
---@param wanted string?
---@param name string
---@return table?
local function choose_config(configs, wanted, name)
  local known = {}
  for i, config in ipairs(configs) do
    known[i] = tostring(config.config_name)
    local is_default = #configs == 1 or config.default == true or known[i] == "default"
    if known[i] == wanted or not wanted and is_default then
      return config
    end
  end
  if #known > 0 then
    local problem = wanted and ("has no subset '%s'"):format(wanted) or "needs the option 'name'"
    errors.raise("%s %s; %s", name, problem, errors.suggest(wanted or "", known))
  elseif wanted then
    errors.raise("%s declares no subsets; choose its files with the option 'data_files'", name)
  end
end

---@param paths string[] all that the data set has
---@param config table?
---@param settings npp.ReadSettings
---@param name string
---@return string[]
local function files_of_split(paths, config, settings, name)
  local split, globs, splits = settings.split or "train", config and config.data_files, {}
  if config and config.data_dir then
    paths = select_files(paths, config.data_dir:gsub("/$", "") .. "/**", name)
  end
  for _, entry in ipairs(as_list(globs)) do
    local key = type(entry) == "table" and tostring(entry.split) or "train"
    splits[key] = splits[key] or {}
    for _, glob in ipairs(as_list(type(entry) == "table" and entry.path or entry)) do
      table.insert(splits[key], config and config.data_dir and "**/" .. glob or glob)
    end
  end
  splits = globs and splits or splits_by_name(paths)
  if not next(splits) then
    errors.raise("%s has no data files (JSON, CSV, TSV, text or Parquet)", name)
  elseif not splits[split] then
    errors.raise(
      "%s has no split '%s'; %s",
      name,
      split,
      errors.suggest(split, errors.names(splits))
    )
  elseif not globs then
    warn_of_unused(paths, splits, name)
  end
  return globs and select_files(paths, splits[split], name) or splits[split]
end

---@param settings npp.ReadSettings with `data_files`: patterns, or a table of them by split
---@param name string
---@return any globs
local function given_globs(settings, name)
  local given, split = settings.data_files, settings.split or "train"
  local splits = type(given) == "table" and given[1] == nil and given or { train = given }
  if settings.name then
    errors.raise("%s: give only one of the options 'name' and 'data_files'", name)
  elseif not splits[split] then
    local hint = errors.suggest(split, errors.names(splits))
    errors.raise("%s: the option 'data_files' has no split '%s'; %s", name, split, hint)
  end
  return splits[split]
end

---@param folder string
---@param prefix string
---@param found string[]
---@param above table<string, true> the real paths of its parents, to which a link may lead
---@return string[] found
local function walk(folder, prefix, found, above)
  local real = core.real_path(folder .. "/" .. prefix) or prefix
  if above[real] then
    return found
  end
  above[real] = true
  for _, name in ipairs(files.list(folder .. "/" .. prefix)) do
    local kind = not name:find "^%." and core.file_kind(folder .. "/" .. prefix .. name)
    if kind == "directory" then
      walk(folder, prefix .. name .. "/", found, above)
    elseif kind then
      found[#found + 1] = prefix .. name
    end
  end
  above[real] = nil
  return found
end

---Only the Hub reads a card for us, and a folder's subsets must not be taken for one.
---@param folder string
local function check_single_subset(folder)
  local card = core.file_kind(folder .. "/README.md") and files.read(folder .. "/README.md") or ""
  local configs = card:match "^%-%-%-.-\nconfigs:(.-)\n%-%-%-" or ""
  if select(2, (configs:match "^(.-)\n%a" or configs):gsub("config_name:", "")) > 1 then
    errors.raise("%s has several subsets; choose the files with the option 'data_files'", folder)
  end
end

---@param path string of a data file
---@param find fun(path: string): string
---@param is_remote? boolean so that it may name only the data set's own files
---@return fun(named: string): string locate where a path in that file leads
local function beside(path, find, is_remote)
  local folder = path:match "^.*/" or ""
  return function(named)
    if is_remote then
      return find(named:find "^/" and named or names.resolve(folder .. named))
    end
    named = files.expand(named)
    return named:find "^/" and named or find(folder .. named:gsub("^%./", ""))
  end
end

---@param name string
---@param settings npp.ReadSettings
---@param visit fun(path: string) is given each file in turn, which is downloaded only then
---@param emit npp.EmitRecord is given those of a folder that has no data files
function sources.each_file(name, settings, visit, emit)
  local kind = core.file_kind(name)
  local is_remote = not kind and names.is_model(name) and not formats.by_name(name)
  if not kind and (name == "text" or formats.by_name("." .. name) and name:find "^%a+$") then
    errors.raise("'%s' is a format; give the path of the file or folder in its place", name)
  elseif not kind and name:find("*", 1, true) then
    errors.raise("%s: give the folder, and the pattern as the option 'data_files'", name)
  elseif kind == "directory" and settings.revision then
    errors.raise("%s is a folder, so the option 'revision' has nothing to choose", name)
  elseif kind ~= "directory" and not is_remote then
    for _, option in ipairs { "split", "name", "data_files", "revision" } do
      if kind and settings[option] then
        errors.raise("%s is one file, so the option '%s' has nothing to choose", name, option)
      end
    end
    settings.locate = beside(name, tostring)
    return visit(name)
  end
  local repository = is_remote and hub.open(name, settings.revision or "main", "dataset") or nil
  local paths, card = nil, {}
  if repository then
    paths, card = repository:list()
  end
  paths = paths or walk(name, "", {}, {})
  local chosen = settings.data_files and select_files(paths, given_globs(settings, name), name)
  local function find(path)
    return repository and errors.check(repository:find(path)) or name:gsub("/$", "") .. "/" .. path
  end
  local folder = folders.survey(chosen or paths, settings)
  if folder and (settings.name or not chosen and as_list(card.configs)[2]) then
    errors.raise("%s: choose a subset's files with the option 'data_files'", name)
  elseif folder then
    local split, words =
      chosen and "train" or settings.split or "train", chosen and {} or SPLIT_OF_WORD
    local roots
    chosen, roots = folders.choose(folder, name, split, words)
    if not folder.metadata[1] then
      settings.locate = beside("", find, is_remote)
      return folders.read(name, folder.kind, chosen, roots, function(record, path)
        emit(record, name:gsub("/$", "") .. "/" .. path)
      end, settings.disable_tqdm)
    end
  elseif not chosen then
    check_single_subset(name)
    local config = choose_config(as_list(card.configs), settings.name, name)
    chosen = files_of_split(paths, config, settings, name)
  end
  for _, path in ipairs(chosen) do
    settings.locate = beside(path, find, is_remote)
    visit(find(path))
  end
end

return sources
