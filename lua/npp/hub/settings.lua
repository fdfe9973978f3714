-- The environment variables that huggingface_hub reads, with its defaults.
local errors = require "npp.errors"
local files = require "npp.files"

local DAY = 24 * 60 * 60

local settings = {}

---The first of the variables that is set and not empty.
---@param ... string
---@return string? value
---@return string? name
local function variable(...)
  for _, name in ipairs { ... } do
    local value = os.getenv(name)
    if value and value ~= "" then
      return value, name
    end
  end
end

---@param path string
---@return string path with ~, $NAME and ${NAME} filled in, where they are set
local function expand(path)
  return (files.expand(path):gsub("%${([%w_]+)}", os.getenv):gsub("%$([%w_]+)", os.getenv))
end

---@param ... string
---@return boolean
local function flag(...)
  local value = (variable(...) or ""):lower()
  return value == "1" or value == "on" or value == "yes" or value == "true"
end

---@param name string
---@return integer
local function seconds(name)
  local value = tonumber(variable(name) or 10)
  if not value or value <= 0 then
    errors.raise("%s must be a positive number of seconds, not '%s'", name, os.getenv(name))
  end
  return math.ceil(math.min(value --[[@as number]], DAY))
end

---@param home string
---@return string?
local function read_token(home)
  local token, origin = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
  if not token then
    origin = expand(variable "HF_TOKEN_PATH" or home .. "/token")
    local file <close> = io.open(origin, "rb")
    token = file and file:read "a" or ""
  end
  if token:find "%S" then
    return errors.check(token:match "^%s*([!-~]+)%s*$", origin .. " does not hold a valid token")
  end
end

---@class npp.HubSettings
---@field cache string
---@field endpoint string without a final slash
---@field token? string
---@field offline boolean
---@field quiet boolean no progress bars
---@field head_timeout integer seconds
---@field download_timeout integer seconds without a byte
---@field ca_file? string
---@field ca_folder? string

---@return string
local function find_home()
  return variable "HF_HOME" or (variable "XDG_CACHE_HOME" or "~/.cache") .. "/huggingface"
end

---@return string folder in which the `datasets` library keeps what it has prepared
function settings.datasets_cache()
  return files.expand(variable "HF_DATASETS_CACHE" or find_home() .. "/datasets")
end

---@return npp.HubSettings
function settings.read()
  local home = find_home()
  local endpoint = variable "HF_ENDPOINT" or "https://huggingface.co"
  if not endpoint:find "^https?://[^/]" then
    errors.raise "HF_ENDPOINT must start with https:// or http://"
  end
  return {
    cache = expand(variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home .. "/hub"),
    endpoint = endpoint:gsub("/+$", ""),
    token = not flag "HF_HUB_DISABLE_IMPLICIT_TOKEN" and read_token(home) or nil,
    offline = flag("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"),
    quiet = flag "HF_HUB_DISABLE_PROGRESS_BARS",
    head_timeout = seconds "HF_HUB_ETAG_TIMEOUT",
    download_timeout = seconds "HF_HUB_DOWNLOAD_TIMEOUT",
    ca_file = variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"),
    ca_folder = variable "SSL_CERT_DIR",
  }
end

return settings
