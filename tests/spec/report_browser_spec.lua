-- Reports, as a real browser shows them.
local Browser = require "support.browser"
local files = require "npp.files"
local json = require "npp.json"
local npp = require "npp"
local report = require "npp.report"
local shell = require "support.shell"
local tiny = require "support.tiny"

local with_browser = Browser.program and it or pending

local SCRIPT, FORMULA = "<script>console.log(1)</script>", "=cmd()"
local IMAGE = [["'><img src=x onerror=console.log(2)>&amp;]]

describe("a report in a browser", function()
  local browser

  setup(function()
    browser = Browser.program and Browser.open()
  end)

  teardown(function()
    return browser and browser:close()
  end)

  local function count(selector)
    return browser:evaluate(("document.querySelectorAll(%q).length"):format(selector))
  end

  local function check_page(path, texts)
    local backgrounds = {}
    for scheme, width in pairs { light = 1200, dark = 360 } do
      local requests, console = browser:show(path, width, scheme)
      assert.same({}, requests)
      assert.same({}, console)
      assert.equal(0, count "script, img, a, link, iframe, [onerror]")
      assert.equal(width, browser:evaluate "document.documentElement.scrollWidth")
      local shown = browser:evaluate "document.body.innerText"
      for _, text in ipairs(texts) do
        assert.truthy(shown:find(text, 1, true), text)
      end
      local curve = browser:evaluate "document.querySelector('path').getBoundingClientRect().width"
      assert.truthy(curve > width / 4 and curve < width)
      backgrounds[scheme] = browser:evaluate "getComputedStyle(document.body).backgroundColor"
    end
    assert.truthy(tonumber(backgrounds.light:match "%d+") > 200)
    assert.truthy(tonumber(backgrounds.dark:match "%d+") < 50)
  end

  with_browser("would be caught if it ran a script or loaded a file", function()
    local requests, console = browser:show(tiny.file("page.html", SCRIPT .. IMAGE), 800, "light")
    assert.equal(1, #requests)
    assert.truthy(#console >= 2)
  end)

  with_browser("shows a run, whose rows, file names and errors stay text", function()
    local model <close> = npp.load(tiny.with_tokenizer(), { devices = { 0, 1 } })
    model:add_lora { r = 2 }
    local lines = {}
    for i, text in ipairs { SCRIPT, FORMULA .. " and more", IMAGE, "a plain row" } do
      lines[i] = json.encode { text = text }
    end
    local name, folder = "<script>" .. FORMULA .. ".jsonl", shell.scratch() .. "/" .. IMAGE
    local function fail(run)
      return run.step == 4 and error(SCRIPT .. " failed", 0)
    end
    assert.error_matches(function()
      npp.train {
        model = model,
        data = npp.data.load(tiny.file(name, table.concat(lines, "\n")), { model = model }),
        batch_size = 4,
        micro_batch_size = 1,
        max_steps = 6,
        output_dir = folder,
        disable_tqdm = true,
        profile = 1,
        callbacks = { { on_step_end = fail } },
      }
    end, "failed")
    local texts = { SCRIPT .. " failed", FORMULA .. " and more", IMAGE, name .. ", line 3" }
    check_page(folder .. "/report.html", texts)
    assert.equal(IMAGE, browser:evaluate "document.title")
    assert.equal(2, count ".track.idle")
    assert.equal(2 * 2 * 4, count ".track.idle i")
    assert.equal(4, count "li p")
  end)

  with_browser("shows a sweep, whose options and messages stay text", function()
    local folder, trials = shell.scratch(), {}
    for i, value in ipairs { SCRIPT, FORMULA, IMAGE } do
      trials[i] = { number = i, status = "done", score = i, output_dir = shell.scratch() }
      trials[i].options, trials[i].message = { [IMAGE] = value, r = 2 ^ i }, "why " .. value
      local log = '{"step": 1, "loss": 3}\n{"step": 2, "loss": %d}\n'
      files.write(trials[i].output_dir .. "/metrics.jsonl", log:format(i))
    end
    local path = report.write_sweep(folder, { trials = trials, best = trials[1], metric = SCRIPT })
    check_page(path, { "why " .. SCRIPT, "why " .. FORMULA, "why " .. IMAGE, "its " .. SCRIPT })
    assert.equal(1 + 3, count "tr")
  end)
end)
