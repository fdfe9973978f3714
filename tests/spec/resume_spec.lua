-- Checkpoints: resuming exactly, refusing another job, and what happens to damaged ones.
local expect = require "support.expect"
local files = require "npp.files"
local fixtures = require "support.fixtures"
local json = require "npp.json"
local npp = require "npp"
local runs = require "support.runs"
local shell = require "support.shell"
local tiny = require "support.tiny"

local merge = fixtures.merge

local function stopped_at(step, options)
  return select(2, runs.train(merge(options, { callbacks = { runs.stop_at(step) } })))
end

local function resume(folder, options)
  local summary
  local warnings, problem = fixtures.warnings(function()
    summary = runs.train(merge({ output_dir = folder, resume = true }, options))
  end)
  return warnings, problem, summary
end

describe("a resumed run", function()
  local EVERYTHING = {
    warmup_steps = 1,
    eval_data = npp.data.from(tiny.rows(3)),
    eval_steps = 2,
    report_to = "tensorboard",
  }
  local summary, whole = runs.train(EVERYTHING)
  summary.seconds = nil

  local function assert_as_unbroken(folder)
    assert.same(runs.log(whole), runs.log(folder))
    assert.same(runs.log(whole, "evaluations.jsonl"), runs.log(folder, "evaluations.jsonl"))
    assert.same({ 1, 2, 3, 4, 5, 6 }, (runs.plotted(folder, "train/loss")))
    assert.same({ runs.plotted(whole, "eval/loss") }, { runs.plotted(folder, "eval/loss") })
    assert(runs.adapter(whole) == runs.adapter(folder), "the adapters differ")
  end

  for step, place in pairs { [2] = "in an epoch", [3] = "at an epoch's end", [6] = "finished" } do
    it("is the unbroken run, if it stopped " .. place, function()
      local folder = stopped_at(step, EVERYTHING)
      local warnings, problem, resumed = resume(folder, EVERYTHING)
      assert.same({ "" }, { warnings, problem })
      assert_as_unbroken(folder)
      resumed.seconds = nil
      assert.same(summary, resumed)
    end)
  end

  it("may go into another folder, which gets the whole log", function()
    local from, folder = stopped_at(4, EVERYTHING), shell.scratch()
    local options = { output_dir = folder, resume_from_checkpoint = from .. "/checkpoint-4/" }
    runs.train(merge(EVERYTHING, options))
    assert_as_unbroken(folder)
    assert.equal(4, #runs.log(from))
  end)

  it("may start from an older checkpoint, and sets the later ones aside", function()
    local _, folder = runs.train(merge(EVERYTHING, { save_steps = 2 }))
    local warnings = resume(folder, merge(EVERYTHING, { resume = folder .. "/checkpoint-2" }))
    assert.matches("(checkpoint-4, checkpoint-6) is set aside", warnings, 1, true)
    assert.same(
      { "2 6", "4 6" },
      { runs.checkpoints(folder), runs.checkpoints(folder .. "/previous-1") }
    )
    assert_as_unbroken(folder)
  end)

  it("redoes an evaluation that an error cut short", function()
    local folder, calls = shell.scratch(), 0
    local function compute_metrics()
      calls = calls + 1
      return calls == 2 and error("a slip", 0) or {}
    end
    local options = merge(EVERYTHING, { compute_metrics = compute_metrics })
    assert.same({
      "training stopped after step 4; it can be resumed from " .. folder .. "/checkpoint-4",
      "a slip",
    }, { resume(folder, options) })
    resume(folder, options)
    assert_as_unbroken(folder)
  end)

  it("gives the same numbers on another device map, with other micro-batches", function()
    local folder = stopped_at(2, EVERYTHING)
    local model <close> =
      runs.model(nil, { device_map = fixtures.runs_on { "cpu:3", "cpu:2", "cpu:0" } })
    resume(
      folder,
      merge(
        EVERYTHING,
        { model = model, batch_size = 2, gradient_accumulation_steps = 2, micro_batch_size = 1 }
      )
    )
    for _, name in ipairs { "loss", "grad_norm", "learning_rate" } do
      expect.near(runs.column(runs.log(whole), name), runs.column(runs.log(folder), name))
    end
  end)

  for kind, prepare in pairs {
    ["all of a model whose tied weight is on two devices"] = function(model)
      model:set_trainable "all"
    end,
    ["DoRA, biases, tied saved modules and added tokens"] = function(model)
      model:resize_token_embeddings(70)
      model:add_lora {
        use_dora = true,
        bias = "all",
        alpha_pattern = { c_attn = 4 },
        modules_to_save = { "wte" },
        ensure_weight_tying = true,
      }
    end,
    ["an adapter and the base's norms"] = function(model)
      model:add_lora():set_trainable { "ln_f" }
    end,
  } do
    it("is exact, and gives its best weights, when it trains " .. kind, function()
      local function run(folder, options)
        local model <close> = tiny.load("gpt2", { devices = { 0, 1 } })
        prepare(model)
        local best = { model = model, load_best_model_at_end = true, greater_is_better = true }
        local warnings, problem, result = resume(folder, merge(EVERYTHING, best, options))
        assert.same({ "" }, { warnings, problem })
        local data, is_model = EVERYTHING.eval_data, model:trains_base()
        local written <close> = is_model and fixtures.model(folder)
          or fixtures.model("gpt2", nil, folder)
        expect.near(result.best_metric, npp.evaluate({ model = model, data = data }).loss)
        expect.near(result.best_metric, npp.evaluate({ model = written, data = data }).loss)
        assert.equal(folder .. "/checkpoint-2", result.best_checkpoint)
        return files.read(folder .. (is_model and "/model" or "/adapter_model") .. ".safetensors")
      end
      local unbroken, folder = shell.scratch(), shell.scratch()
      run(folder, { callbacks = { runs.stop_at(3) } })
      assert(run(unbroken) == run(folder))
      assert.same(runs.log(unbroken), runs.log(folder))
    end)
  end

  it("keeps f16's loss scale, and the count of skipped steps", function()
    local function steep(output)
      return -64 * output:token_logprobs():sum(), "targets"
    end
    local options, folder, unbroken =
      { fp16 = true, loss = steep, max_steps = 12 }, shell.scratch(), shell.scratch()
    local _, _, wanted = resume(unbroken, options)
    assert(wanted.skipped > 2 and wanted.skipped < 10)
    resume(folder, merge(options, { callbacks = { runs.stop_at(10) } }))
    assert.equal(wanted.skipped, select(3, resume(folder, options)).skipped)
    assert.same(runs.log(unbroken), runs.log(folder))
    assert(runs.adapter(unbroken) == runs.adapter(folder))
  end)

  it(
    "keeps the best checkpoint, the count toward early stopping, and callbacks' changes",
    function()
      local SCORES, step = { 5, 7, 6, 6.5, 4, 9 }, nil
      local options = {
        eval_data = EVERYTHING.eval_data,
        eval_steps = 1,
        compute_metrics = function()
          return { score = SCORES[step] }
        end,
        metric_for_best_model = "score",
        load_best_model_at_end = true,
        early_stopping_patience = 3,
        save_total_limit = 1,
        lr_scheduler_type = "constant",
      }
      local seen
      local callback = {
        on_step_end = function(run)
          step, run.learning_rate = run.step, run.learning_rate / 2
          run.state = { sum = (run.state.sum or 0) + step, bound = -math.huge }
          seen = run.state
        end,
      }
      local folder, elsewhere = shell.scratch(), shell.scratch()
      resume(folder, merge(options, { callbacks = { callback, runs.stop_at(4) } }))
      options.callbacks = { callback }
      for _, where in ipairs { elsewhere, folder } do
        local _, _, result = resume(where, merge(options, { resume = folder .. "/checkpoint-4" }))
        assert.same(
          { 5, 7, where .. "/checkpoint-2" },
          { result.steps, result.best_metric, result.best_checkpoint }
        )
        assert.same({ sum = 15, bound = -math.huge }, seen)
        assert.equal(0.01 / 16, runs.log(where)[5].learning_rate)
        assert.equal("2 5", runs.checkpoints(where))
        assert(runs.adapter(where) == runs.adapter(folder .. "/checkpoint-2"))
      end
      assert.equal(5, select(3, resume(folder, options)).steps)
    end
  )

  it("takes a new length and rate, and says so", function()
    local _, folder = runs.train { lr_scheduler_type = "constant" }
    local warnings =
      resume(folder, { lr_scheduler_type = "constant", max_steps = 7, learning_rate = 0.5 })
    assert.equal("resuming after step 6 with another learning_rate, max_steps", warnings)
    assert.equal(0.5, runs.log(folder)[7].learning_rate)
  end)
end)

describe("a checkpoint", function()
  it("is an adapter folder", function()
    local model <close> = runs.model()
    local _, folder = runs.train { model = model }
    local fresh <close> =
      tiny.load("gpt2"):load_adapter(folder .. "/checkpoint-6", { trainable = true })
    assert.same(tiny.flat(model, "tensor"), tiny.flat(fresh, "tensor"))
  end)

  -- It was saved after step 4 by the first release. Never write it again: it is what users have.
  it("of format version 1 goes on as an unbroken run does", function()
    local options = {
      eval_data = npp.data.from(tiny.rows(3)),
      eval_steps = 2,
      load_best_model_at_end = true,
      early_stopping_patience = 5,
      report_to = "tensorboard",
    }
    local model <close>, unbroken = runs.model(), shell.scratch()
    runs.train(merge(options, { model = model, output_dir = unbroken }))
    local folder, wanted = shell.scratch(), tiny.flat(model, "tensor")
    options.resume, options.model = fixtures.root .. "checkpoints/version-1/checkpoint-4", model
    local warnings, problem = resume(folder, options)
    assert.same({ "" }, { warnings, problem })
    for _, name in ipairs { "step", "loss", "grad_norm", "learning_rate" } do
      expect.near(runs.column(runs.log(unbroken), name), runs.column(runs.log(folder), name), 1e-4)
    end
    expect.near(wanted, tiny.flat(model, "tensor"), 1e-4)
  end)

  it("refuses another job by name, and changes nothing", function()
    local folder, other_rows = stopped_at(2), tiny.rows(10)
    other_rows[7].input_ids[2] = 0
    local function base_with(lora, changed) -- a merged export: its norms are the same
      local model <close>, merged = tiny.load("gpt2"):add_lora(lora), shell.scratch()
      for _, parameter in ipairs(model:trainable()) do
        parameter.tensor:assign(parameter.tensor:to() + (parameter.name:find(changed) and 1 or 0))
      end
      model:save_merged(merged, { verbose = false })
      return fixtures.model(merged):add_lora { r = 2, lora_dropout = 0.2 }
    end
    local frozen_half = runs.model():set_trainable({ "lora_A" }, false)
    local listing = files.list(folder)
    for message, options in pairs {
      ["'data' was"] = { data = npp.data.from(other_rows) },
      ["'global_batch_size' was 4, and is now 8"] = { gradient_accumulation_steps = 2 },
      ["'rows_per_epoch' was 10, and is now 8"] = { dataloader_drop_last = true },
      ["'shuffle' was true, and is now false"] = { shuffle = false },
      ["'seed' was 42, and is now 1"] = { seed = 1 },
      ["'data_seed' was 42, and is now 1"] = { data_seed = 1 },
      ["'r' was 2, and is now 3"] = { model = runs.model { r = 3 } },
      ["'lora_alpha' was 8, and is now 4"] = { model = runs.model { lora_alpha = 4 } },
      ["c_fc.lora_A.weight' trains now"] = {
        model = runs.model { target_modules = { "c_attn", "c_fc" } },
      },
      ["trained then, and does not now"] = { model = runs.model { layers_to_transform = { 0 } } },
      ["'quantize' was false, and is now \"nf4\""] = {
        model = runs.model(nil, { quantize = "nf4" }),
      },
      ["lora_A.weight' trained then"] = { model = frozen_half },
      ["other weights than tests/fixtures/models/gpt2 had, such as 'transformer.h.1.mlp.c_fc."] = {
        model = base_with({ target_modules = { "h.1.mlp.c_fc" } }, "lora_B"),
      },
      ["such as 'transformer.wte.weight'"] = {
        model = base_with({ trainable_token_indices = { 11 } }, "tokens"),
      },
      ["is not a checkpoint; name one"] = { resume = folder },
      ["there is no such checkpoint"] = { resume = folder .. "/checkpoint-3" },
    } do
      local _ <close> = options.model
      assert.matches(message, select(2, resume(folder, options)), 1, true)
    end
    assert.same(listing, files.list(folder))
    assert.equal(2, #runs.log(folder))
  end)

  it("knows its base in another folder, tells of a new config, and outlives the files", function()
    local moved = tiny.copy("gpt2", { layer_norm_epsilon = 0.5, _name_or_path = "elsewhere" })
    local model <close> = fixtures.model(moved):add_lora { r = 2, lora_dropout = 0.2 }
    local cleaner = {
      on_train_begin = function()
        files.remove(moved)
      end,
    }
    local folder = stopped_at(2)
    local warnings, problem = resume(folder, { model = model, callbacks = { cleaner } })
    assert.is_nil(problem)
    assert.matches("^[^\n]*config.json now has another layer_norm_epsilon$", warnings)
    local function digests(step)
      return json.read(("%s/checkpoint-%d/state.json"):format(folder, step)).base.digests
    end
    assert.same(digests(2), digests(6))
  end)

  it("knows a base by its values, in a .bin file or quantized by bitsandbytes", function()
    local function digests(path)
      local model <close> = npp.load(fixtures.root .. path)
      return require("npp.train.base").describe(model).digests
    end
    assert.same(digests "models/opt-postnorm", digests "checkpoints/bin/opt-postnorm")
    local name = "transformer.h.0.attn.c_attn.weight"
    local int8, nf4 =
      digests "checkpoints/quantized/gpt2-int8", digests "checkpoints/quantized/gpt2-nf4"
    assert(int8[name] and nf4[name] and int8[name] ~= nf4[name])
  end)

  it("keeps weights that are frozen, and are not the base's", function()
    local function staged(seed) -- the norm has learnt in an earlier stage
      local model = runs.model({ seed = seed }):set_trainable({ "lora_A" }, false)
      local norm = model:set_trainable({ "ln_f.weight" }).modules["transformer.ln_f"].weight
      norm:assign(norm:load():to() * seed)
      return model:set_trainable({ "ln_f.weight" }, false)
    end
    local unbroken <close> = staged(2)
    local first <close> = staged(2)
    local second <close> = staged(3)
    local _, whole = runs.train { model = unbroken }
    local folder = stopped_at(2, { model = first })
    assert.is_false((pcall(runs.adapter, folder .. "/checkpoint-2"))) -- it would lack the norm
    resume(folder, { model = second })
    assert.same(runs.log(whole), runs.log(folder))
  end)

  local function edit(change)
    return function(path)
      files.write(path, change(files.read(path)))
    end
  end
  local DAMAGE = {
    ["is missing"] = os.remove,
    ["is cut short"] = edit(function(bytes)
      return bytes:sub(1, #bytes // 2)
    end),
    ["has one wrong bit"] = edit(function(bytes)
      return bytes:sub(1, -4) .. string.char(bytes:byte(-3) ~ 1) .. bytes:sub(-2)
    end),
  }
  for how, damage in pairs(DAMAGE) do
    it("is passed over, and cannot be named, if any file " .. how, function()
      local _, whole = runs.train { save_steps = 4 }
      local names = files.list(whole .. "/checkpoint-6")
      assert.equal(7, #names)
      for _, name in ipairs(names) do
        local folder = shell.scratch()
        files.copy(whole, folder)
        damage(folder .. "/checkpoint-6/" .. name)
        local message = folder .. "/checkpoint-6 is damaged: " .. name
        assert.matches(
          message,
          select(2, resume(folder, { resume = folder .. "/checkpoint-6" })),
          1,
          true
        )
        assert.matches(message, resume(folder), 1, true)
        assert.same(runs.log(whole), runs.log(folder))
        assert(runs.adapter(whole) == runs.adapter(folder .. "/checkpoint-6"))
        assert.equal("6", runs.checkpoints(folder .. "/previous-1"))
      end
    end)
  end

  it("that is the only one, and damaged, does not let the run start afresh", function()
    local folder = stopped_at(2)
    os.remove(folder .. "/checkpoint-2/optimizer.safetensors")
    assert.matches("every checkpoint in .* is damaged", select(2, resume(folder)))
  end)

  it("is not taken for damaged if Ctrl-C comes while it is checked", function()
    local folder, decode = stopped_at(2), json.decode
    finally(function()
      json.decode = decode
    end)
    function json.decode()
      error("interrupted", 0)
    end
    assert.same({ false, "interrupted" }, { pcall(npp.checkpoint.latest, folder) })
  end)

  it("must exist for resume_from_checkpoint, and need not for resume", function()
    expect.failure(function()
      runs.train { resume_from_checkpoint = true }
    end, "has no checkpoint")
    assert.equal(6, runs.train({ resume = true }).steps)
  end)

  it("of a later format, or of transformers, is refused and not taken for damaged", function()
    local _, folder = runs.train { save_steps = 4 }
    local path = folder .. "/checkpoint-6/checkpoint.json"
    json.write(path, merge(json.read(path), { version = 2 }))
    assert.matches("has format version 2", select(2, resume(folder)))
    os.rename(path, folder .. "/checkpoint-6/trainer_state.json")
    assert.matches("is transformers' checkpoint", select(2, resume(folder)))
  end)

  it("from before the weights were ruined outlasts save_total_limit", function()
    local folder = shell.scratch()
    local ruin = {
      on_step_end = function(run)
        local tensor = run.model:trainable()[1].tensor
        tensor:assign(tensor:to() * (run.step == 3 and 0 / 0 or 1))
      end,
    }
    local options = { max_steps = 40, save_steps = 1, save_total_limit = 1 }
    local warnings, problem = resume(folder, merge(options, { callbacks = { ruin } }))
    assert.matches("^step 4: .* not finite", warnings)
    assert.matches("step 23: .* not been finite for 20 steps", problem)
    assert.equal("2 3", runs.checkpoints(folder))
    assert.equal(
      0,
      select(3, resume(folder, merge(options, { resume = folder .. "/checkpoint-2" }))).skipped
    )
  end)
end)

describe("an output folder", function()
  it("keeps an earlier run apart from a new one, whose failure leaves its adapter", function()
    local _, folder = runs.train { save_steps = 4 }
    local log, adapter = runs.log(folder), runs.adapter(folder)
    local failing = {
      on_step_end = function(run)
        assert(run.step < 2)
      end,
    }
    local warnings, problem = resume(folder, { resume = false, seed = 1, callbacks = { failing } })
    assert.matches("held an earlier run, which is kept", warnings)
    assert.truthy(problem)
    assert.same(
      { "2", "4 6" },
      { runs.checkpoints(folder), runs.checkpoints(folder .. "/previous-1") }
    )
    assert.same({ 2, log }, { #runs.log(folder), runs.log(folder .. "/previous-1") })
    assert(adapter == runs.adapter(folder))
    resume(folder, { seed = 1 })
    assert(adapter ~= runs.adapter(folder) and adapter == runs.adapter(folder .. "/previous-1"))
  end)

  it("loses the earlier run only with overwrite_output_dir", function()
    local _, folder = runs.train { save_steps = 4 }
    assert.equal(
      "",
      (resume(folder, { resume = false, overwrite_output_dir = true, max_steps = 1 }))
    )
    assert.same({
      ".lock",
      "adapter_config.json",
      "adapter_model.safetensors",
      "checkpoint-1",
      "metrics.jsonl",
      "report.html",
    }, files.list(folder))
  end)

  it(
    "keeps an earlier adapter or model when a whole model is trained, and is never the base",
    function()
      local _, folder = runs.train {}
      local function train_all(base)
        local model <close> = fixtures.model(base):set_trainable "all"
        return select(2, resume(folder, { model = model, resume = false, max_steps = 1 }))
      end
      local adapter = runs.adapter(folder)
      assert.is_nil(train_all "gpt2")
      assert(adapter == runs.adapter(folder .. "/previous-1") and not pcall(runs.adapter, folder))
      local first = files.read(folder .. "/model.safetensors")
      assert.matches("holds the checkpoint that this model reads", train_all(folder))
      assert.is_nil(train_all "llama")
      assert(first == files.read(folder .. "/previous-2/model.safetensors"))
    end
  )

  for _, overwrite in ipairs { false, true } do
    it("mixes no earlier model or template into the result: " .. tostring(overwrite), function()
      local base, folder = tiny.with_tokenizer(), shell.scratch()
      local earlier <close>, tokenizer = npp.load(base)
      tokenizer.chat_template = "{{ messages }}"
      earlier:save_merged(folder, { verbose = false })
      files.write(folder .. "/notes.txt", "mine")
      local model <close> = npp.load(base):add_lora {}
      local options = { model = model, max_steps = 1, overwrite_output_dir = overwrite }
      assert.matches("previous%-1", (resume(folder, options)))
      assert.equal(
        ".lock adapter_config.json adapter_model.safetensors checkpoint-1 metrics.jsonl "
          .. "notes.txt previous-1 report.html tokenizer.json tokenizer_config.json",
        table.concat(files.list(folder), " ")
      )
      local kept <close> = npp.load(folder .. "/previous-1")
      assert.equal("{{ messages }}", kept.tokenizer.chat_template)
      assert.matches("holds the checkpoint that this model reads", select(2, resume(base, options)))
    end)
  end

  it("serves one run at a time", function()
    local output, status
    local intruder = {
      on_train_begin = function(run)
        output, status =
          shell.run(runs.command(("runs.train { output_dir = %q }"):format(run.output_dir)))
      end,
    }
    local _, folder = runs.train { callbacks = { intruder } }
    assert.matches("another run is writing to " .. folder, output, 1, true)
    assert.same({ 1, 6 }, { status, #runs.log(folder) })
  end)

  it("takes no other process's export or sweep while a run lasts", function()
    local code = [[local model, folder = runs.model(), %q
      print(pcall(model.save_adapter, model, folder))
      print(pcall(model.save_merged, model, folder))
      print(pcall(npp.sweep, { model = require("support.tiny").load "gpt2", output_dir = folder,
        data = npp.data.from(require("support.tiny").rows(4)), grid = { r = { 1, 2 } } }))]]
    local output
    local intruder = {
      on_train_begin = function(run)
        output = shell.run(runs.command(code:format(run.output_dir)))
      end,
    }
    local _, folder = runs.train { callbacks = { intruder }, max_steps = 1 }
    assert.equal(3, select(2, output:gsub("another run is writing to", "")), output)
    local model <close> = runs.model()
    model:save_adapter(folder)
  end)
end)

describe("a loop written by hand", function()
  -- Two optimizers, of which one trains a tensor that is not the model's.
  local function loop(folder, steps)
    local model <close> = runs.model(nil, { devices = { 0 } })
    local pipeline <close> = npp.pipeline(model)
    local scale <close> = npp.tensor(1, { device = 0 }):requires_grad()
    local optimizers = { npp.optim.adamw(model:trainable()), npp.optim.adamw { scale } }
    local parts = { model = model, optimizer = optimizers, pipeline = pipeline }
    local state = folder
        and npp.checkpoint.latest(folder)
        and npp.checkpoint.load(folder .. "/checkpoint-0", parts)
      or { step = 0 }
    for batch in npp.data.from(tiny.rows(2 * steps)):batches(2, { skip = state.step }) do
      pipeline:step(batch, function(output)
        return -(output:token_logprobs() * scale):sum(), "targets"
      end)
      for _, optimizer in ipairs(optimizers) do
        optimizer.learning_rate = 2 * optimizer.learning_rate
        optimizer:step()
      end
      state.step = state.step + 1
      if folder then
        npp.checkpoint.save(folder .. "/checkpoint-0", merge(parts, { state = state }))
      end
    end
    return { tiny.flat(model, "tensor"), scale:item() }
  end

  it("saves and resumes exactly", function()
    local folder = shell.scratch()
    loop(folder, 2)
    assert.same(loop(nil, 4), loop(folder, 4))
  end)

  it("has its checkpoint back after a death between the two renames that replace it", function()
    local folder = shell.scratch()
    loop(folder, 2)
    files.rename(folder .. "/checkpoint-0", folder .. "/checkpoint-0.replaced")
    assert.equal(folder .. "/checkpoint-0", npp.checkpoint.latest(folder))
  end)

  it("is told what cannot be saved", function()
    local model <close> = runs.model()
    local parts = {
      model = model,
      optimizer = npp.optim.adamw(model:trainable()),
      pipeline = npp.pipeline(model),
    }
    local function refused(folder, options, ...)
      expect.failure(function()
        npp.checkpoint.save(folder, merge(parts, options))
      end, ...)
    end
    local folder, cycle = shell.scratch(), {}
    cycle.again = cycle
    refused(folder, { state = { seen = { [5] = true } } }, "state.seen cannot be saved")
    refused(folder, { state = { f = print } }, "state.f cannot be saved")
    refused(folder, { state = cycle }, "tables deep")
    refused(folder, { optimizer = model }, "must come from npp.optim")
    refused(tiny.file("notes.txt", "mine"):match "(.*)/", {}, "something other than a checkpoint")
    parts.pipeline:step(tiny.rows(2))
    refused(folder, {}, "call it after optimizer:step()")
  end)
end)
