-- The processors of sound: Whisper's log-mel spectrogram, and Jukebox's plain samples.
local Values = require "npp.media.values"
local errors = require "npp.errors"
local fields = require "npp.media.fields"
local tables = require "npp.tables"

local MOST_SAMPLES = 1 << 26 -- in one row
local RATE = { "integer", min = 1000, max = 768000 }

local CLASSES = {
  Whisper = {
    sampling_rate = tables.merge(RATE, { default = 16000 }),
    feature_size = { "integer", default = 80, min = 1, max = 1024 },
    hop_length = { "integer", default = 160, min = 1 },
    chunk_length = { "integer", default = 30, min = 1, max = 600 },
    n_fft = { "integer", default = 400, min = 4, max = 1 << 16 },
    padding_value = { "number", default = 0 },
    padding_side = { "string", default = "right", choices = { "right" } },
    dither = { "number", default = 0, min = 0, max = 0 },
    -- transformers saves these, and works them out again from the others.
    n_samples = { "integer" },
    nb_max_frames = { "integer" },
    mel_filters = { "table" },
  },
  Jukebox = { sampling_rate = RATE },
}

---@class npp.SoundMaker: npp.Maker
---@field private common table what the recipes of all files have
local Sounds = { kind = "audio", CLASSES = CLASSES }
Sounds.__index = Sounds

---@param given table the config's fields
---@param class string
---@param model_config table
---@return npp.SoundMaker
function Sounds.new(given, class, model_config)
  local settings = fields.read(given, CLASSES[class])
  local rate = settings.sampling_rate or model_config.sampling_rate or 44100
  local self = setmetatable({ sampling_rate = rate, unread = settings.unread }, Sounds)
  self.common = { kind = "samples", rate = rate }
  if class == "Whisper" then
    self.window = settings.chunk_length * rate
    errors.check(settings.n_fft % 2 == 0, "'n_fft' must be even")
    for _, name in ipairs { "n_fft", "hop_length" } do
      errors.check(settings[name] <= self.window, ("'%s' is past 'chunk_length'"):format(name))
    end
    self.common = {
      kind = "log_mel",
      rate = rate,
      mels = settings.feature_size,
      n_fft = settings.n_fft,
      hop_length = settings.hop_length,
      padding = settings.padding_value,
    }
  end
  return self
end

---@param facts table of the file
---@return integer samples at the model's rate
function Sounds:length(facts)
  return -(-facts.frames * self.sampling_rate // facts.rate)
end

---@param facts table of the file
---@param request { first: integer, count: integer, window?: integer } in samples; a shorter sound
---  is padded to the window
---@return table fields
---@return integer work_bytes
function Sounds:make(facts, request)
  local recipe = tables.merge(self.common, { path = facts.path, checksum = facts.checksum })
  recipe.first, recipe.count = request.first, request.count
  recipe.padded_count = request.window or request.count
  if recipe.padded_count > MOST_SAMPLES then
    errors.raise("%d samples is past a row's limit of %d", recipe.padded_count, MOST_SAMPLES)
  elseif recipe.kind == "samples" then
    return { input_values = Values.new(recipe, { recipe.padded_count }) }, 0
  end
  local shape = { recipe.mels, recipe.padded_count // recipe.hop_length }
  return { input_features = Values.new(recipe, shape) }, 4 * recipe.padded_count
end

return Sounds
