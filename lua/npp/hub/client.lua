-- Talking to the Hub: redirects, who gets the token, retries, and resumed downloads.
local core = require "npp.core"
local errors = require "npp.errors"

local MAX_REDIRECTS = 10
-- In seconds. The delay doubles with each retry; the Hub counts requests over five minutes.
local FIRST_DELAY, LONGEST_DELAY, LONGEST_SILENT_DELAY = 0.25, 301, 5

---@class npp.HubResponse
---@field status? integer nil if no whole answer came
---@field problem string what to say if this counts as a failure
---@field headers table<string, string> by lower-case name
---@field redirect? string

---@class npp.HubClient
---@field private settings npp.HubSettings
---@field private connection npp.HttpClient
local Client = { ATTEMPTS = 6 }
Client.__index = Client

---@param settings npp.HubSettings
---@return npp.HubClient
function Client.new(settings)
  return setmetatable({ settings = settings, connection = core.http_client() }, Client)
end

---Scheme, host and port. The rest of a URL may hold a signature, so messages never show it.
---@param url string
---@return string? origin nil unless it is HTTP or HTTPS
local function origin_of(url)
  local scheme, authority = url:lower():match "^(https?://)([^/?#]*)"
  return scheme and scheme .. authority:gsub("^.*@", "")
end

---@private
---@param request npp.HttpRequest
---@return npp.HubResponse
function Client:send_once(request)
  local settings, origin = self.settings, origin_of(request.url)
  request.token = origin == origin_of(settings.endpoint) and settings.token or nil
  request.ca_file, request.ca_folder = settings.ca_file, settings.ca_folder
  local status, text, redirect = self.connection:send(request)
  if not status then
    return { problem = ("%s: %s"):format(origin, text), headers = {} }
  end
  local headers = {}
  for line in text:gmatch "[^\r\n]+" do
    local name, value = line:match "^([^:]+):%s*(.*)"
    if name then
      headers[name:lower()] = value:match "^.*%S" or ""
    end
  end
  local problem = ("%s answered %d"):format(origin, status)
  return { status = status, problem = problem, headers = headers, redirect = redirect }
end

---Follows redirects. A HEAD request stops at one that describes the file, as the Hub's redirect to
---its storage does.
---@private
---@param url string
---@param request table the fields of an npp.HttpRequest other than the URL
---@return npp.HubResponse
function Client:send(url, request)
  local response, described = nil, {}
  for _ = 0, MAX_REDIRECTS do
    request.url = url
    response = self:send_once(request)
    local headers = response.headers
    for _, name in ipairs { "x-repo-commit", "x-linked-etag", "x-linked-size" } do
      headers[name] = described[name] or headers[name]
    end
    described = headers
    if not response.redirect then
      return response
    elseif not request.output and headers["x-linked-etag"] and headers["x-linked-size"] then
      response.status = 200
      return response
    elseif not origin_of(response.redirect) then
      response.problem = response.problem .. ", a redirect that is not to HTTP or HTTPS"
      return response
    end
    url = response.redirect
  end
  response.problem = ("%s after %d redirects"):format(response.problem, MAX_REDIRECTS)
  return response
end

---Waits and returns true if the request is worth another try.
---@param response npp.HubResponse
---@param failures integer in a row, this one included
---@param attempts integer
---@return boolean
local function pause_for_retry(response, failures, attempts)
  local status = response.status
  if failures >= attempts or (status and status < 500 and status ~= 408 and status ~= 429) then
    return false
  end
  local headers = response.headers
  local reset = status == 429
    and (headers.ratelimit or ""):match ";%s*r%s*=%s*0%s*;%s*t%s*=%s*(%d+)"
  local asked = reset and tonumber(reset) + 1 -- it is rounded down
    or tonumber((headers["retry-after"] or ""):match "^%d+$" or "")
  local delay = math.min(asked or FIRST_DELAY * 2 ^ (failures - 1), LONGEST_DELAY)
  if delay > LONGEST_SILENT_DELAY then
    errors.warn("%s; trying again in %.0f s", response.problem, delay)
  end
  core.sleep(delay)
  return true
end

---@param url string
---@param attempts integer
---@return npp.HubResponse
function Client:head(url, attempts)
  local response
  for attempt = 1, attempts do
    response = self:send(url, { timeout = self.settings.head_timeout })
    if not pause_for_retry(response, attempt, attempts) then
      break
    end
  end
  return response
end

---@param path string
---@return integer
local function size_of(path)
  return select(2, core.file_kind(path)) or 0
end

---Completes the file at `path`. Every attempt starts from `url`, because signed redirects expire,
---and one that gets further than any before it does not count as a failure.
---@param url string
---@param path string
---@param wanted { size?: integer, limit?: integer, on_progress?: fun(bytes: integer) } the size of
---the whole file, or else the most that it may have
---@return string? problem
function Client:download(url, path, wanted)
  local size, limit = wanted.size, wanted.size or wanted.limit
  local request = { output = path, limit = limit, on_progress = wanted.on_progress }
  request.timeout = self.settings.download_timeout
  local failures, furthest = 0, size_of(path)
  local response
  repeat
    response = self:send(url, request)
    local status, reached = response.status, size_of(path)
    -- 416: nothing lies past the bytes that we have. The caller checks whether they are right.
    if status == 416 or (size and size > 0 and reached >= size) then
      return nil
    elseif limit and reached > limit then
      return ("it is longer than %d bytes"):format(limit)
    elseif status == 200 or status == 206 then
      if reached >= (size or 0) then
        return nil
      end
      response = { problem = ("only %d of %d bytes came"):format(reached, size), headers = {} }
    end
    failures, furthest = reached > furthest and 1 or failures + 1, math.max(reached, furthest)
  until not pause_for_retry(response, failures, Client.ATTEMPTS)
  return response.problem
end

return Client
