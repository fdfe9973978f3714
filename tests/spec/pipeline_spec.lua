-- The executor, as scripts meet it. That every split gives the same numbers is in split_spec.lua.
local expect = require "support.expect"
local npp = require "npp"
local tiny = require "support.tiny"

local TWO = { "cpu:0", "cpu:1" }

local function order_on(pipeline, device)
  local order = {}
  for _, action in ipairs(pipeline.last.timeline) do
    order[#order + 1] = action.device == device and action.phase:sub(1, 1) .. action.micro_batch
      or nil
  end
  return table.concat(order, " ")
end

describe("a schedule", function()
  local model, batch = tiny.adapted("llama", { devices = TWO }), tiny.rows(3)

  for name, orders in pairs {
    naive = { "f1 b1 f2 b2 f3 b3", "f1 b1 f2 b2 f3 b3" },
    gpipe = { "f1 f2 f3 b1 b2 b3", "f1 f2 f3 b1 b2 b3" },
    ["1f1b"] = { "f1 f2 b1 f3 b2 b3", "f1 b1 f2 b2 f3 b3" },
  } do
    it(name .. " runs its own order", function()
      local pipeline <close> = npp.pipeline(model, { schedule = name, micro_batch_size = 1 })
      pipeline:step(batch)
      assert.same(orders, { order_on(pipeline, "cpu:0"), order_on(pipeline, "cpu:1") })
      assert.matches("cpu:1 +%d+%% busy +F1", tostring(pipeline))
    end)
  end

  it("naive takes a batch whole", function()
    local pipeline <close> = npp.pipeline(model, { schedule = "naive" })
    pipeline:step(tiny.rows(40, 90))
    assert.equal(1, pipeline.last.micro_batches)
  end)

  it("1f1b holds a fixed number of micro-batches, and GPipe all of them", function()
    local function activations(schedule, rows)
      local shape =
        { batch_size = rows, max_length = 64, micro_batch_size = 1, schedule = schedule }
      return model:plan(shape).devices[1].activation_bytes
    end
    assert.equal(activations("1f1b", 8), activations("1f1b", 64))
    assert.is_true(activations("gpipe", 64) > 6 * activations("gpipe", 8))
  end)

  local F, B = "forward", "backward"
  for message, lists in pairs {
    ["deadlock:\n  cpu:0: the backward of stage 1, micro-batch 1 waits for the backward"] = {
      ["cpu:0"] = { { B, 1, 1 }, { F, 1, 1 } },
      ["cpu:1"] = { { F, 2, 1 }, { B, 2, 1 } },
    },
    ["lacks the backward of stage 2, micro-batch 1"] = {
      ["cpu:0"] = { { F, 1, 1 }, { B, 1, 1 } },
      ["cpu:1"] = { { F, 2, 1 } },
    },
    ["the forward of stage 1, micro-batch 1 twice"] = { ["cpu:0"] = { { F, 1, 1 }, { F, 1, 1 } } },
    ["action 1 for 'cpu:0': stage 2 is on cpu:1"] = { ["cpu:0"] = { { F, 2, 1 } } },
    ["the micro-batches are 1 to 1, not 2"] = { ["cpu:0"] = { { F, 1, 2 } } },
    ["the stages are 1 to 2, not 0"] = { ["cpu:0"] = { { F, 0, 1 } } },
    ['it must be { "forward"'] = { ["cpu:0"] = { { "sideways", 1, 1 } } },
    ["must return a list"] = true,
  } do
    it("is refused before it runs: " .. message:gsub("\n.*", ""), function()
      local pipeline <close> = npp.pipeline(model, {
        schedule = function()
          return lists
        end,
      })
      expect.failure(function()
        pipeline:step { batch[1] }
      end, message)
    end)
  end

  it("gives the same gradients in any valid order, on any map", function()
    local function gradients(device_map, schedule)
      local deep <close> = tiny.adapted("llama-deep", { device_map = device_map })
      npp.pipeline(deep, { schedule = schedule, micro_batch_size = 1 }):step(tiny.rows(7))
      return tiny.flat(deep, "grad")
    end
    local expected = gradients("cpu:0", "naive")
    math.randomseed(1)
    for _ = 1, 20 do
      local device_map = { [""] = math.random(0, 2), lm_head = math.random(0, 2) }
      for layer = 0, 7 do
        device_map["model.layers." .. layer] = math.random(0, 2)
      end
      local times = {}
      local schedule = npp.schedules.from_clock(function(part, micro_batch)
        local own = times[micro_batch] or { [0] = 0 }
        times[micro_batch], own[part] = own, own[part] or own[part - 1] + math.random(40)
        return own[part]
      end)
      expect.near(expected, gradients(device_map, schedule))
    end
  end)
end)

describe("a user's loss", function()
  local batch = tiny.rows(5)
  for i, row in ipairs(batch) do
    row.weight = i
  end

  local function run(rows, loss, settings)
    local model <close> = tiny.adapted("opt", { devices = TWO })
    local pipeline <close> =
      npp.pipeline(model, { micro_batch_size = settings or 2, dropout = false })
    return pipeline:step(rows, loss), tiny.flat(model, "grad")
  end

  it("weighs rows, with a count that is itself computed", function()
    local loss, gradients = run(batch, function(output)
      local weights = output:row_values "weight"
      return -(output:row_sums(output:token_logprobs()) * weights):sum(), weights:sum()
    end)
    local expected_loss, expected = 0, {}
    for _, row in ipairs(batch) do
      local row_loss, row_gradients = run { row }
      local share = row.weight * (#row.input_ids - 1) / 15
      expected_loss = expected_loss + share * row_loss
      for i, value in ipairs(row_gradients) do
        expected[i] = (expected[i] or 0) + share * value
      end
    end
    expect.near(expected_loss, loss)
    expect.near(expected, gradients)
  end)

  it("has several terms, each with its own count, whatever the split", function()
    local function two_terms(output)
      local logits = output:logits()
      return -output:token_logprobs():sum(), "targets", (logits * logits):sum() * 0.01, "rows"
    end
    local whole_loss, whole = run(batch, two_terms, 5)
    local loss, gradients = run(batch, two_terms, 1)
    expect.near(whole_loss, loss)
    expect.near(whole, gradients)
    assert.is_true(loss > run(batch) + 0.01)
  end)

  it("sees the present values of its variables, and constants from any CPU device", function()
    local model <close> = tiny.adapted("llama", { devices = { "cpu:2", "cpu:1" } })
    local pipeline, factor, two = npp.pipeline(model), 1, npp.tensor(2, { device = "cpu:0" })
    local function scaled(output)
      return output:token_logprobs():sum() * -factor * two, "targets"
    end
    local plain = pipeline:step(batch)
    expect.near(2 * plain, pipeline:step(batch, scaled))
    factor = 3
    expect.near(6 * plain, pipeline:step(batch, scaled))
    expect.near(plain, pipeline:step(batch))
  end)

  it("may load weights, and make and read constants of any type, as it is recorded", function()
    local plain <close> = tiny.adapted("gpt2", { quantize = "int8" })
    local lazy <close> = tiny.adapted("gpt2", { quantize = "int8" })
    local doubled = npp.pipeline(lazy):evaluate(tiny.rows(3), function(output)
      lazy.modules["transformer.h.0.mlp.c_fc"].weight:load()
      local two = npp.tensor(2, { dtype = "bf16" })
      assert.equal(2, two:item())
      return -(output:token_logprobs() * two):sum(), "targets"
    end)
    expect.near(2 * npp.pipeline(plain):evaluate(tiny.rows(3)), doubled)
  end)

  it("refuses what was computed from a trainable tensor outside it, but takes a copy", function()
    local own <close> = tiny.adapted "llama"
    local doubled = npp.tensor(1):requires_grad() * 2
    local function step(factor)
      return npp.pipeline(own):step(tiny.rows(3), function(output)
        return -(output:token_logprobs() * factor):sum(), "targets"
      end)
    end
    expect.failure(function()
      step(doubled)
    end, "computed outside the step")
    expect.near(2 * step(1), step(doubled:to()))
  end)

  it("trains tensors of its own", function()
    local model <close> = tiny.load("llama", { devices = TWO })
    local probe = npp.full({ 48, 1 }, 0, { device = model.device_map.lm_head }):requires_grad()
    local pipeline, optimizer =
      npp.pipeline(model), npp.optim.adamw({ probe }, { learning_rate = 0.01 })
    local function distance(output)
      local miss = output.hidden:matmul(probe) - 1
      return (miss * miss):sum(), "tokens"
    end
    assert.equal(1, pipeline:step(batch, distance))
    for _ = 1, 20 do
      optimizer:step()
      pipeline:step(batch, distance)
    end
    assert.is_true(pipeline:evaluate(batch, distance) < 0.7)
  end)

  it("is refused if it would depend on the split", function()
    local model <close> = tiny.adapted "llama"
    local pipeline, weight = npp.pipeline(model), model:trainable()[1].tensor
    local function with(term)
      return pipeline:step(batch, function(output)
        local each = output:token_logprobs()
        return term(each:sum(), each), "targets"
      end)
    end
    for message, term in pairs {
      ["'multiply' makes this loss depend"] = function(sum)
        return sum * sum
      end,
      ["'exp' makes"] = function(sum)
        return sum:exp()
      end,
      ["'add' makes"] = function(sum)
        return sum + 1
      end,
      ["'divide' makes"] = function(sum, each)
        return sum / each:abs():sum()
      end,
      ["'subtract' makes"] = function(sum, each)
        return (each - sum):sum()
      end,
      ["'less' makes"] = function(_, each)
        return each:reshape({ "targets", 1 }):less(each):sum()
      end,
      ["must be sums over tokens"] = function()
        return (weight * weight):sum()
      end,
    } do
      expect.failure(function()
        with(term)
      end, message)
    end
    expect.near(
      pipeline:step(batch),
      with(function(sum, each)
        return 0 + -sum * 3 / 2 + (each * 0.5):sum()
      end)
    )
  end)

  it("reports its faults, and leaves the pipeline usable", function()
    local model <close> = tiny.adapted("llama", { devices = TWO })
    local pipeline, leaked = npp.pipeline(model), nil
    local before = pipeline:evaluate(batch)
    for message, loss in pairs {
      ["add(f32[tokens, 48], f32[targets])"] = function(output)
        leaked = output.hidden
        return output.hidden + output:token_logprobs()
      end,
      ["not f32[targets]"] = function(output)
        return output:token_logprobs(), "targets"
      end,
      ["returns its count"] = function(output)
        return output:token_logprobs():sum()
      end,
      ["no values outside"] = function(output)
        return output.hidden:sum():item()
      end,
      ["nothing trainable"] = function(output)
        return output:row_values("weight"):sum(), "rows"
      end,
      ["'reward' must be a number"] = function(output)
        return (output:row_sums(output:token_logprobs()) * output:row_values "reward"):sum(), "rows"
      end,
      ["inside one of its own steps"] = function()
        return model:logits { 1 }
      end,
    } do
      expect.failure(function()
        pipeline:step(batch, loss)
      end, message)
    end
    expect.failure(function()
      return leaked * 2
    end, "recorded in a step")
    expect.near(before, pipeline:step(batch))
  end)
end)

describe("a batch", function()
  local model = tiny.adapted "gpt2"
  for message, batch in pairs {
    ["row 2 of the batch: item 2 of 'input_ids' is 67, not an id from 0 to 66"] = {
      { input_ids = { 1, 2 } },
      { input_ids = { 1, 67 } },
    },
    ["item 2 of 'labels' is -1"] = { { input_ids = { 1, 2 }, labels = { 1, -1 } } },
    ["has 2 'input_ids' but 1 'labels'"] = { { input_ids = { 1, 2 }, labels = { 1 } } },
    ["has 97 tokens, and the model's n_positions is 96"] = tiny.rows(1, 97),
    ["a batch is a list of rows"] = { input_ids = { 1, 2 } },
  } do
    it("is refused: " .. message, function()
      expect.failure(function()
        npp.pipeline(model):step(batch)
      end, message)
    end)
  end

  it("is cut into even micro-batches by its tokens", function()
    local pipeline <close> = npp.pipeline(tiny.adapted("llama", { devices = TWO }))
    local rows = tiny.rows(32, 16)
    table.move(tiny.rows(4, 128), 1, 4, 33, rows)
    local plan = pipeline:plan(rows)
    assert.is_true(plan.micro_batches >= 4)
    assert.equal(1024, plan.micro_batches * plan.tokens)
  end)
end)

describe("a parameter that is frozen or thawed between steps", function()
  local batch = tiny.rows(3)

  it("gets the gradients that a new pipeline gives it", function()
    local function gradients(is_reused)
      local model <close> = tiny.adapted("llama", { devices = TWO })
      local pipeline, count = npp.pipeline(model), #model:trainable()
      pipeline:step(batch)
      npp.optim.adamw(model:trainable()):zero_grad()
      model.modules["model.norm"].weight:load():requires_grad()
      assert.equal(count + 1, #model:trainable())
      pipeline = is_reused and pipeline or npp.pipeline(model)
      pipeline:step(batch)
      model:trainable()[1].tensor:requires_grad(false)
      assert.equal(count, #model:trainable())
      pipeline = is_reused and pipeline or npp.pipeline(model)
      pipeline:step(batch)
      return tiny.flat(model, "grad")
    end
    expect.near(gradients(false), gradients(true))
  end)

  it("is followed by its optimizer", function()
    local x = npp.tensor({ 3, 4 }):requires_grad()
    local optimizer <close> = npp.optim.adamw({ x }, { learning_rate = 0 })
    optimizer:step()
    x:requires_grad(false)
    expect.failure(function()
      optimizer:step()
    end, "was frozen")
    local square = x:requires_grad() * x
    square:sum():backward()
    assert.equal(10, (optimizer:step()))
  end)
end)
