-- The languages of a tokenizer for translation: which there are, and the frame that names one.
local errors = require "npp.errors"
local json = require "npp.json"
local options = require "npp.options"
local parts = require "npp.tokenizer.parts"
local tables = require "npp.tables"

---@class npp.LanguageRules
---@field codes string[]
---@field spelling? string a code's token, for string.format
---@field default? string the source language; without one, a text needs none
---@field is_first boolean whether the code stands before the text, or else after its EOS

---@alias npp.LanguageScheme fun(settings: npp.TokenizerConfig, name: string): npp.LanguageRules

---@class npp.Languages
---@field private engine npp.TokenizerEngine
---@field private settings npp.TokenizerConfig whose fields hold `src_lang` and `tgt_lang`
---@field private rules npp.LanguageRules
---@field private frames table<string, string> post-processors by code
---@field private current? string the engine's
local Languages = {}
Languages.__index = Languages

---@param engine npp.TokenizerEngine
---@param settings npp.TokenizerConfig
---@param name string the checkpoint's
---@return npp.Languages
function Languages.new(engine, settings, name)
  local rules, is_listed = settings.known.languages(settings, name), tables.set(settings.additional)
  rules.spelling = rules.spelling or "%s"
  for _, code in ipairs(rules.codes) do
    local token = rules.spelling:format(code)
    local id, is_added = engine:find(token)
    if id and not is_added then
      errors.check(engine:add(json.encode { content = token, special = true, normalized = false }))
    end
    settings.additional[#settings.additional + 1] = id and not is_listed[token] and token or nil
  end
  errors.check(settings.roles.eos_token, name .. " has no eos_token")
  local self = { engine = engine, settings = settings, rules = rules, frames = {} }
  setmetatable(self, Languages)
  for _, key in ipairs { "src_lang", "tgt_lang" } do
    local label = ("%s: tokenizer_config.json: '%s'"):format(name, key)
    self:set(key, settings.field(key, "string"), label)
  end
  return self
end

---@private
---@param token string
---@return string code
function Languages:code_of(token)
  return token:match("^" .. self.rules.spelling:format "(.+)" .. "$") or token
end

---Any special token without a role may name a language, so that a script can add one.
---@return string[]
function Languages:codes()
  local codes = {}
  for i, token in ipairs(self.settings.additional) do
    codes[i] = self:code_of(token)
  end
  return codes
end

---@param id any
---@return string? code whose token has this id
function Languages:code_at(id)
  local token = math.type(id) == "integer" and self.engine:token(id)
  for _, known in ipairs(self.settings.additional) do
    if known == token then
      return self:code_of(known)
    end
  end
end

---@param label string
---@param code any with or without what its token has around it
---@return string token
function Languages:token(label, code)
  code = self:code_of(options.value(label, code, { "string", required = true }))
  local codes = self:codes()
  for i, known in ipairs(codes) do
    if known == code then
      return self.settings.additional[i]
    end
  end
  local hint = errors.suggest(code, codes)
  return errors.raise("%s: there is no language %s; %s", label, errors.show(code), hint)
end

---@param key "src_lang"|"tgt_lang"
---@return string? code
function Languages:get(key)
  return self.settings.fields[key] or key == "src_lang" and self.rules.default or nil
end

---@param key "src_lang"|"tgt_lang"
---@return boolean whether texts need a language, and neither the files nor a script have named it
function Languages:is_missing(key)
  return self.rules.default ~= nil and not self.settings.fields[key]
end

---@param key "src_lang"|"tgt_lang"
---@param code any
---@param label string
function Languages:set(key, code, label)
  self.settings.fields[key] = code ~= nil and self:code_of(self:token(label, code)) or nil
end

---@private
---@param code string?
---@return string post_processor
function Languages:frame(code)
  local texts = { eos_token = self.settings.roles.eos_token }
  texts.language_token = code and self:token("tokenizer:encode", code)
  local words = not code and "A eos" or self.rules.is_first and "language A eos" or "A eos language"
  return json.encode(parts.template(words, (words:gsub("A", "A B")), function(role)
    return texts[role], (assert(self.engine:find(texts[role])))
  end))
end

---Has the engine frame texts in a language.
---@param code? string default: that of the source, or of the target
---@param is_target? boolean
---@return string post_processor
function Languages:select(code, is_target)
  code = code or self:get(is_target and "tgt_lang" or "src_lang")
  if not code and self.rules.default then
    local text = "a target text needs its language; set tokenizer.tgt_lang, such as to '%s'"
    errors.raise(text, self.rules.default)
  end
  local frame = self.frames[code or false] or self:frame(code)
  if frame ~= self.current then
    errors.check(self.engine:set_post_processor(frame))
    self.frames[code or false], self.current = frame, frame
  end
  return frame
end

return Languages
