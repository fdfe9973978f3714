-- A Hub on the loopback interface, holding the model "acme/tiny", and the same files as the data
-- set `self.dataset`, whose card is `self.card`. It serves from the spec's own
-- process while a child npplua runs, so a spec can watch and bend every answer.
-- Like the real one, it redirects small files within itself and large ones to another origin.
local files = require "npp.files"
local json = require "npp.json"
local shell = require "support.shell"
local socket = require "socket"
local url = require "socket.url"

local Hub = {}
Hub.__index = Hub

local function listen(backlog)
  local server = assert(socket.tcp4())
  assert(server:bind("127.0.0.1", 0))
  assert(not backlog or server:listen(backlog))
  return server, "http://127.0.0.1:" .. select(2, server:getsockname())
end

-- `commits` maps a commit to its files, and `refs` a revision to a commit.
function Hub.new(commits, refs)
  local self = setmetatable({ commits = commits, refs = refs, home = shell.scratch() }, Hub)
  self.server, self.endpoint = listen(8)
  self.storage, self.storage_url = listen(8)
  self.refuser, self.dead_url = listen(nil)
  self.cache = self.home .. "/hub"
  self.model = self.cache .. "/models--acme--tiny"
  return self
end

function Hub:close()
  for _, server in ipairs { self.server, self.storage, self.refuser } do
    server:close()
  end
end

local etags = {}

-- Files of over 1000 bytes count as large.
function Hub.etag(content)
  if not etags[content] then
    local path, is_large = shell.scratch() .. "/blob", #content > 1000
    files.write(path, is_large and content or ("blob %d\0"):format(#content) .. content)
    etags[content] = shell.run((is_large and "sha256sum " or "sha1sum ") .. path):match "%x+"
  end
  return etags[content]
end

local function with_range(request, content, headers)
  local start = tonumber((request.headers.range or ""):match "^bytes=(%d+)%-$" or "")
  if start and start >= #content then
    return { status = 416, headers = {}, body = "" }
  elseif start then
    headers["Content-Range"] = ("bytes %d-%d/%d"):format(start, #content - 1, #content)
  end
  return { status = start and 206 or 200, headers = headers, body = content:sub((start or 0) + 1) }
end

local function refusal(status, code, commit)
  local headers = { ["X-Error-Code"] = code, ["X-Repo-Commit"] = commit }
  return { status = status, headers = headers, body = code }
end

function Hub:listing(commit)
  if not self.commits[commit] then
    return refusal(404, "RevisionNotFound")
  end
  local siblings = {}
  for name in pairs(self.commits[commit]) do
    siblings[#siblings + 1] = { rfilename = name }
  end
  local body = json.encode { sha = commit, siblings = siblings, cardData = self.card }
  return { status = 200, headers = {}, body = body }
end

function Hub:answer(request)
  local commit, name = request.path:match "^/content/(%x+)/(.+)%?signature=secret$"
  if commit then
    request.file, request.wants_content = url.unescape(name), request.method == "GET"
    local content = self.commits[commit][request.file]
    return with_range(request, content, { ETag = ('W/"%s"'):format(Hub.etag(content)) })
  end
  local revision
  local dataset, listed = request.path:match "^/api/datasets/(.+)/revision/([^/]+)$"
  if listed and dataset == self.dataset then
    return self:listing(self.refs[url.unescape(listed)] or listed)
  end
  local repository
  repository, revision, name = request.path:match "^/(.-)/resolve/([^/]+)/(.+)$"
  if repository ~= (self.dataset and "datasets/" .. self.dataset or "acme/tiny") then
    return refusal(401, "RepoNotFound")
  end
  request.file, commit = url.unescape(name), self.refs[url.unescape(revision)] or revision
  local content = self.commits[commit] and self.commits[commit][request.file]
  if not self.commits[commit] then
    return refusal(404, "RevisionNotFound")
  elseif not content then
    return refusal(404, "EntryNotFound", commit)
  end
  local headers = { ["X-Repo-Commit"] = commit }
  headers.Location = ("/content/%s/%s?signature=secret"):format(commit, name)
  if #content > 1000 then
    headers.Location = self.storage_url .. headers.Location
    headers["X-Linked-Etag"], headers["X-Linked-Size"] =
      ('"%s"'):format(Hub.etag(content)), #content
  end
  return { status = #content > 1000 and 302 or 307, headers = headers, body = "moved" }
end

-- `self.bend(request, response)` may change a response, or give it these fields:
--   cut    send only so many bytes of the body
--   hang   leave the connection open afterwards
--   mute   send nothing at all
function Hub:serve(server, held)
  local connection = assert(server:accept())
  connection:settimeout(5)
  local request = { headers = {}, at_storage = server == self.storage }
  request.method, request.target = assert(connection:receive()):match "^(%u+) (%S+)"
  request.path = request.target:gsub("^http://[^/]*", "")
  for line in
    function()
      return assert(connection:receive()):match ".+"
    end
  do
    local name, value = line:match "^([^:]+): (.*)$"
    request.headers[name:lower()] = value
  end
  table.insert(self.requests, request)
  local response = self:answer(request)
  if self.bend then
    self.bend(request, response)
  end
  local lines = { ("HTTP/1.1 %d Mock"):format(response.status), "Connection: close" }
  for name, value in pairs(response.headers) do
    lines[#lines + 1] = name .. ": " .. value
  end
  lines[#lines + 1] = ("Content-Length: %d\r\n\r\n"):format(#response.body)
  local body = request.method == "GET" and response.body:sub(1, response.cut) or ""
  if not response.mute then
    connection:send(table.concat(lines, "\r\n") .. body)
  end
  if response.hang then
    held[#held + 1] = connection
  else
    connection:close()
  end
end

-- Runs Lua code in a new npplua, in which `open` is npp.source's. Of the environment, the child has
-- only `variables` (false unsets one), a scratch HF_HOME, and this Hub as its endpoint.
-- `self.tick` is called while it runs. Returns its output and its exit status.
function Hub:run(code, variables)
  local environment = { HF_HOME = self.home, HF_ENDPOINT = self.endpoint }
  for name in ("ASAN_OPTIONS LSAN_OPTIONS UBSAN_OPTIONS LD_LIBRARY_PATH"):gmatch "%S+" do
    environment[name] = os.getenv(name)
  end
  for name, value in pairs(variables or {}) do
    environment[name] = value or nil
  end
  local command = "echo $$; exec 2>&1 env -i"
  for name, value in pairs(environment) do
    command = ("%s %s=%s"):format(command, name, shell.quote(value))
  end
  code = "local open = require('npp.source').open; " .. code
  local child = assert(io.popen(("%s %s -e %s"):format(command, shell.npplua, shell.quote(code))))
  self.requests, self.pid = {}, child:read "l"
  local held, deadline = {}, socket.gettime() + 60
  while not files.read(("/proc/%s/stat"):format(self.pid)):find "%) Z " do
    for _, server in ipairs((socket.select({ self.server, self.storage }, nil, 0.005))) do
      self:serve(server, held)
    end
    if socket.gettime() > deadline then
      os.execute("kill -KILL " .. self.pid)
    elseif self.tick then
      self.tick()
    end
  end
  for _, connection in ipairs(held) do
    connection:close()
  end
  local output = child:read "a"
  return output, select(3, child:close())
end

-- The Range header, or "all", of each request for a file's content in the last run.
function Hub:downloads()
  local ranges = {}
  for _, request in ipairs(self.requests) do
    ranges[#ranges + 1] = request.wants_content and (request.headers.range or "all") or nil
  end
  return ranges
end

return Hub
