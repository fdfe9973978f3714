-- Hooks and model:activations.
local expect = require "support.expect"
local families = require "support.families"
local fixtures = require "support.fixtures"
local npp = require "npp"
local numbers = require "support.numbers"
local runs = require "support.runs"
local tiny = require "support.tiny"

local IDS = { 3, 9, 27, 14, 42 }

local function nothing() end

describe("model:activations", function()
  it("gives each layer's own output, and each block's, from any device", function()
    local model <close> = tiny.load("llama", { devices = { 0, 1 }, device_map = "balanced" })
    local out = model:activations(IDS, "*")
    local given = model:activations(IDS, { "down_proj", "layers.*" }, { input = true })
    local function weight(path)
      return model.modules[path].weight:load():to "cpu:0"
    end
    local rows = weight("model.embed_tokens"):gather(npp.tensor(IDS, { dtype = "i32" }))
    assert.same(rows:tolist(), out["model.embed_tokens"]:tolist())
    for layer = 0, 2 do
      local block = "model.layers." .. layer
      local down, attended = block .. ".mlp.down_proj", out[block .. ".self_attn.o_proj"]
      expect.near(given[down]:matmul(weight(down):transpose()):tolist(), out[down]:tolist())
      expect.near((given[block] + attended + out[down]):tolist(), out[block]:tolist())
    end
    assert.same(model:logits(IDS):tolist(), out.lm_head:tolist())
    assert.equal(2, #model:used_devices())
  end)

  it("gives what forward hooks read in transformers, with an adapter", function()
    local expected, compared = fixtures.lists(fixtures.root .. "hooks.safetensors"), 0
    for _, name in ipairs { "llama", "gpt2", "opt" } do
      local placed = { devices = { 0, 1 }, device_map = "balanced" }
      local model <close> = fixtures.model(name, placed, name)
      for side, input in pairs { input = true, output = false } do
        local paths, prefix = {}, ("%s/%s/"):format(name, side)
        for key in pairs(expected) do
          paths[#paths + 1] = key:match("^" .. prefix .. "(.*)")
        end
        local found = model:activations(IDS, paths, { input = input })
        for _, path in ipairs(paths) do
          numbers.assert_near(expected[prefix .. path], found[path]:tolist(), 1e-5, prefix .. path)
          compared = compared + 1
        end
      end
    end
    assert.equal(59, compared)
  end)

  it("names the nearest module", function()
    local model <close> = tiny.load "llama"
    expect.failure(function()
      model:activations(IDS, "model.layers.1.mlp")
    end, "no layer or block 'model.layers.1.mlp'", "model.layers.1.mlp.down_proj")
    expect.failure(function()
      model:hook("model.nrom", nothing)
    end, "did you mean 'model.norm'?")
  end)
end)

describe("a hook", function()
  local function gathering(model, modules)
    local seen = {}
    local hook = model:hook(modules, function(values, reading)
      seen[#seen + 1], reading.values = reading, values:tolist()
    end)
    return seen, hook
  end

  it("gets each row of a step and of an evaluation once, however they are cut", function()
    local model <close> = tiny.adapted("llama", { devices = { 0, 1 }, device_map = "balanced" })
    local rows, path, expected = tiny.rows(5), "model.layers.2.mlp.down_proj", {}
    for i, row in ipairs(rows) do
      expected[i] = model:activations(row.input_ids, path)[path]:tolist()
    end
    local pipeline <close> =
      npp.pipeline(model, { micro_batch_size = 2, gradient_checkpointing = true })
    local seen, hook = gathering(model, path)
    pipeline:step(rows, function(output) -- its count needs a first pass
      return output:token_logprobs():sum(), (output:token_logprobs() * 0 + 1):sum()
    end)
    pipeline:evaluate(rows)
    hook:close()
    pipeline:evaluate(rows)
    assert.equal(10, #seen)
    for i, reading in ipairs(seen) do
      local row = (i - 1) % 5 + 1
      assert.same(
        { i <= 5 and "training" or "forward", "cpu:1" },
        { reading.phase, reading.device }
      )
      assert.same(rows[row], reading.row)
      expect.near(expected[row], reading.values)
    end
  end)

  it("follows generation token by token", function()
    local model <close> = tiny.load("llama", { devices = { 0, 1 }, device_map = "balanced" })
    local settings = { max_new_tokens = 3, min_new_tokens = 3 }
    local plain = model:generate(IDS, settings)
    local seen = gathering(model, "model.norm")
    assert.same(plain, model:generate(IDS, settings))
    assert.same({ 1, 6, 7 }, runs.column(seen, "first"))
    assert.equal("generation", seen[3].phase)
    local ids = table.move(plain, #plain - 2, #plain - 1, 6, { table.unpack(IDS) })
    expect.near(model:activations(ids, "model.norm")["model.norm"][-1]:tolist(), seen[3].values)
  end)

  it("changes no bit of a run with dropout, and reads the fused head", function()
    local _, expected = runs.train { max_steps = 2 }
    local model <close> = runs.model()
    local seen = gathering(model, "*")
    local _, folder = runs.train { model = model, max_steps = 2 }
    assert.equal(runs.adapter(expected), runs.adapter(folder))
    assert.equal("lm_head", seen[#seen].path)
    assert.equal((#seen[#seen].row.input_ids - 1) * tiny.VOCABULARY, #seen[#seen].values)
  end)

  it("has its memory in the plan", function()
    local model <close> = tiny.adapted "llama"
    local job = { batch_size = 4, max_length = 32, micro_batch_size = 2 }
    local before = model:plan(job).devices[1].peak_bytes
    local _ <close> = model:hook("layers.*", nothing)
    local bytes = 3 * 4 * 32 * model.config.hidden_size * 4
    assert.is_true(model:plan(job).devices[1].peak_bytes >= before + 3 * bytes)
  end)

  it("fails the step with its error, and may run the model or close itself", function()
    local model <close> = tiny.adapted "llama"
    local pipeline <close> = npp.pipeline(model)
    local calls, hook = 0, nil
    hook = model:hook("model.norm", function()
      calls = calls + 1
      model:logits(IDS)
      assert(calls > 1, "my mistake")
      hook:close()
    end)
    expect.failure(function()
      pipeline:step(tiny.rows(2))
    end, "my mistake")
    assert.equal(0, model:trainable()[1].grad:norm():item())
    model:generate(IDS, { max_new_tokens = 3 })
    assert.equal(2, calls)
  end)

  local function check(case)
    local model <close> = families.model(case)
    local pipeline <close> = npp.pipeline(model)
    local loss = families.loss_of(model)
    local expected, unread = pipeline:evaluate(case.rows, loss), {}
    local seen, hook = gathering(model, "*")
    assert.equal(expected, pipeline:evaluate(case.rows, loss), case.name)
    for _, path in ipairs(hook.paths) do
      local is_idle = path:find "shared$" or path:find "contact_head" or path:find "luke.pooler"
      is_idle = is_idle or path == "owlvit.visual_projection" or path:find "text_model.pooler"
      is_idle = is_idle or model.net.interpolates and path:find "vision.*position_embedding$"
      unread[path] = not is_idle and not path:find "expert_%d" or nil
    end
    for _, reading in ipairs(seen) do
      unread[reading.path] = nil
    end
    assert.same({}, unread, case.name)
  end

  it("reads the tokens that are sent to each expert", function()
    local case = families.cases.switch
    local model <close> = families.base(case)
    local names = { "encoder.block.1.layer.1.mlp.experts.*.wi" }
    local given = model:activations(case.rows[1], names, { input = true })
    local count = 0
    for path, values in pairs(model:activations(case.rows[1], names)) do
      local weight = model.modules[path].weight:load():to "cpu:0"
      expect.near(given[path]:matmul(weight:transpose()):tolist(), values:tolist())
      count = count + #values
    end
    assert.is_true(count > 1 and count <= #case.rows[1].input_ids)
  end)

  it("reads every layer and block of every family, and leaves its loss", function()
    local done = {}
    for _, case in ipairs(families.cases) do
      local kind = npp.json.read(case.folder .. "/config.json").model_type
      if not done[kind] then
        done[kind] = true
        check(case)
      end
    end
    assert.is_true(done.t5 and done.mixtral)
  end)
end)
