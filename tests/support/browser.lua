-- A headless Chromium, driven over a pair of pipes. It opens files, and can look up no host.
local json = require "npp.json"
local shell = require "support.shell"

local Browser = {}
Browser.__index = Browser

-- With NPP_BROWSER set, as in CI, the specs fail rather than skip if it is missing.
Browser.program = os.getenv "NPP_BROWSER" or shell.run("command -v chromium"):match "^/[^\n]+"

local FLAGS = {
  "--headless --no-sandbox --no-zygote --disable-gpu --disable-dev-shm-usage --no-first-run",
  "--disable-background-networking --disable-component-update --disable-sync --disable-extensions",
  "--disable-crash-reporter --no-proxy-server '--host-resolver-rules=MAP * ~NOTFOUND'",
  "--hide-scrollbars --remote-debugging-pipe",
}

function Browser.open()
  local folder = shell.scratch()
  local command = "cd %s && mkfifo in out && (HOME=$PWD timeout 120 %s %s --user-data-dir=profile "
    .. "about:blank 3<in 4>out >log 2>&1 &)"
  local flags = table.concat(FLAGS, " ")
  assert(os.execute(command:format(shell.quote(folder), shell.quote(Browser.program), flags)))
  local self = setmetatable({ calls = 0, events = {}, log = folder .. "/log" }, Browser)
  self.input = assert(io.open(folder .. "/in", "wb"))
  self.output = assert(io.open(folder .. "/out", "rb"))
  local target = self:call("Target.createTarget", { url = "about:blank" })
  self.session =
    self:call("Target.attachToTarget", { targetId = target.targetId, flatten = true }).sessionId
  for _, domain in ipairs { "Page", "Network", "Log", "Runtime" } do
    self:call(domain .. ".enable")
  end
  return self
end

function Browser:receive()
  local bytes = {}
  for byte in self.output:lines(1) do
    if byte == "\0" then
      return json.decode(table.concat(bytes), "the browser's message")
    end
    bytes[#bytes + 1] = byte
  end
  error("the browser has ended: " .. shell.run("cat " .. shell.quote(self.log)))
end

function Browser:call(method, params)
  self.calls = self.calls + 1
  local request = { id = self.calls, method = method, params = params, sessionId = self.session }
  assert(self.input:write(json.encode(request), "\0")):flush()
  while true do
    local message = self:receive()
    if message.id == self.calls then
      return message.result or error(json.encode(message.error))
    end
    table.insert(self.events, message)
  end
end

function Browser:evaluate(expression)
  local reply = self:call("Runtime.evaluate", { expression = expression, returnByValue = true })
  assert(not reply.exceptionDetails, json.encode(reply))
  return reply.result.value
end

local COMPLAINTS = {
  ["Log.entryAdded"] = true,
  ["Runtime.consoleAPICalled"] = true,
  ["Runtime.exceptionThrown"] = true,
}

-- Loads a file. Returns what else it asked for, and what it wrote to the console.
function Browser:show(path, width, scheme)
  local screen = { width = width, height = 900, deviceScaleFactor = 1, mobile = false }
  self:call("Emulation.setDeviceMetricsOverride", screen)
  local features = { { name = "prefers-color-scheme", value = scheme } }
  self:call("Emulation.setEmulatedMedia", { features = features })
  local url = "file://"
    .. path:gsub("[^%w/._-]", function(byte)
      return ("%%%02X"):format(byte:byte())
    end)
  self.events = {}
  assert(not self:call("Page.navigate", { url = url }).errorText, "cannot open " .. path)
  local seen = 0
  repeat
    seen = seen + 1
    self.events[seen] = self.events[seen] or self:receive()
  until self.events[seen].method == "Page.loadEventFired"
  self:evaluate "document.body.offsetHeight" -- lays it out
  local requests, console = {}, {}
  for _, event in ipairs(self.events) do
    if event.method == "Network.requestWillBeSent" and event.params.request.url ~= url then
      table.insert(requests, event.params.request.url)
    elseif COMPLAINTS[event.method] then
      table.insert(console, json.encode(event.params))
    end
  end
  return requests, console
end

function Browser:close()
  self.session = nil
  self:call "Browser.close"
  self.output:read "a"
  self.input:close()
  self.output:close()
end

return Browser
