-- Jukebox's tokenizer: the ids of an artist, of genres, and of the characters of lyrics.
local core = require "npp.core"
local errors = require "npp.errors"
local json = require "npp.json"

---@class npp.SongLabels
---@field private model npp.Model
---@field private versions string[] by level
---@field private lists table<string, table<string, integer>>
---@field private warned table<string, boolean>
---@field private letters? npp.TokenizerEngine
local SongLabels = {}
SongLabels.__index = SongLabels

local ALPHABET =
  "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789.,:;!?-+'\"()[] \t\n"

---@param model npp.Model
---@return npp.SongLabels
function SongLabels.new(model)
  local config =
    json.decode(model.originals.code["tokenizer_config.json"] or "{}", "tokenizer_config.json")
  local versions = type(config.version) == "table" and config.version or { "v3", "v2", "v2" }
  return setmetatable({ model = model, versions = versions, lists = {}, warned = {} }, SongLabels)
end

---@private
---@param name "artists"|"genres"|"lyrics"
---@return table<string, integer>
function SongLabels:list(name)
  local file = name .. ".json"
  local text = errors.check(self.model.originals.code[file], self.model.name .. " has no " .. file)
  self.lists[name] = self.lists[name] or json.decode(text, file)
  return self.lists[name]
end

---@private
---@param name "artists"|"genres"
---@param text string
---@return integer id 0 for one that the model does not know
function SongLabels:find(name, text)
  local key = text:gsub(utf8.charpattern, function(character)
    return core.unicode_case(utf8.codepoint(character), "lower")
  end)
  if self.versions[self.model.net.music.level + 1] ~= "v3" then
    key = key:gsub("[^a-z0-9.]+", "_"):gsub("^_", ""):gsub("_$", "") .. ".v2"
  end
  local id = self:list(name)[key]
  if not id and not self.warned[name] then
    errors.warn("%s.json lacks %s; it and any others are taken as unknown", name, errors.show(key))
    self.warned[name] = true
  end
  return id or 0
end

---@param artist string "" if it is not known
---@param genres string|string[]
---@return integer[] ids of the artist, and then of the genres
function SongLabels:names(artist, genres)
  local ids = { artist ~= "" and self:find("artists", artist) or 0 }
  local is_whole = self.versions[self.model.net.music.level + 1] == "v3"
  for _, text in ipairs(type(genres) == "table" and genres or { genres }) do
    ---@cast text string
    for genre in text:gmatch(is_whole and ".+" or "[^_]+") do
      ids[#ids + 1] = self:find("genres", genre)
    end
  end
  ids[2] = ids[2] or 0
  return ids
end

---Accents come off, and what is then not in the alphabet is left out.
---@param text string
---@return integer[] ids
function SongLabels:lyrics(text)
  if text == "" then
    return {}
  elseif not self.letters then
    local places = {}
    for place = 1, #ALPHABET do
      places[ALPHABET:sub(place, place)] = place - 1
    end
    local layout =
      '{"normalizer": {"type": "NFD"}, "model": {"type": "BPE", "merges": [], "vocab": %s}}'
    self.letters = assert(core.tokenizer(layout:format(json.encode(places))))
  end
  local is_old, ids = self.versions[1] == "v2", {}
  text = text:gsub("\\", "\n"):gsub("%+", is_old and "" or "+")
  for i, place in ipairs(assert(self.letters:encode(text, nil, false, false))) do
    ids[i] = is_old and place + 1 or self:list("lyrics")[ALPHABET:sub(place + 1, place + 1)] or 0
  end
  return ids
end

---The characters that a window is told of: those around its place in the song, after any padding.
---@param ids integer[]
---@param count integer
---@param place number of the window's middle, as a share of the song
---@return integer[]
function SongLabels.around(ids, count, place)
  local first, chosen =
    math.min(math.max(math.floor(#ids * place) - count // 2, 0), #ids - count), {}
  for i = 1, count do
    chosen[i] = ids[first + i] or 0
  end
  return chosen
end

return SongLabels
