-- npp.train: the training loop, written on the calls that any script can make.
local Pipeline = require "npp.pipeline"
local Progress = require "npp.progress"
local RunFolder = require "npp.train.output"
local core = require "npp.core"
local errors = require "npp.errors"
local evaluate = require "npp.evaluate"
local losses = require "npp.pipeline.loss"
local optim = require "npp.optim"
local options = require "npp.options"
local random = require "npp.random"
local rates = require "npp.train.rates"
local read_settings = require "npp.train.settings"
local scope = require "npp.scope"

---@param settings table
---@return fun(): npp.Row[] next_batch epoch after epoch, each in an order of its own
local function endless_batches(settings)
  local epoch, batches = 0, nil
  return function()
    local batch = batches and batches()
    if not batch then
      epoch = epoch + 1
      local order = { shuffle = settings.shuffle, seed = random.mix(settings.seed, epoch) }
      batches = settings.data:batches(settings.rows_per_step, order)
      batch = batches()
    end
    return batch
  end
end

---The batch that needs the most memory. If it fits, so does every step.
---@param settings table
---@return npp.Row[]
local function longest_rows(settings)
  return settings.data:longest(settings.rows_per_step)
end

---@class npp.TrainingSummary
---@field steps integer
---@field skipped integer steps whose gradients were not finite
---@field loss number the mean over the steps
---@field tokens integer
---@field seconds number
---@field eval? npp.Evaluation of `eval_data`, at the end

---@param settings table
---@return npp.TrainingSummary
local function run_steps(settings)
  local model = settings.model
  local pipeline <close> = Pipeline.new(model, options.select(settings, Pipeline.OPTIONS))
  local optimizer <close> = optim.adamw(model:trainable(), options.select(settings, optim.OPTIONS))
  pipeline:plan(longest_rows(settings), settings.loss):check()
  model:load_weights()
  optimizer:zero_grad()

  local folder <close> = RunFolder.open(settings.output_dir)
  local done, diverged = 0, false
  local _ <close> = scope.on_exit(function(problem)
    if problem and optimizer.updates > 0 and not diverged then
      folder:rescue(model, done)
    end
  end)
  local progress <close> = Progress.new("training", settings.steps)
  local next_batch = endless_batches(settings)
  local summary = { steps = settings.steps, skipped = 0, loss = 0, tokens = 0, seconds = 0 }
  for step = 1, settings.steps do
    local started = core.clock()
    optimizer.learning_rate = settings.learning_rate
      * rates.factor(settings.lr_scheduler_type, optimizer.updates, settings.warmup, settings.steps)
    local loss = pipeline:step(next_batch(), settings.loss)
    local grad_norm, updated = optimizer:step()
    local tokens, seconds = pipeline.last.tokens, core.clock() - started

    done, diverged = step, not losses.is_finite(loss)
    folder:log {
      step = step,
      loss = loss,
      learning_rate = optimizer.learning_rate,
      grad_norm = grad_norm,
      tokens = tokens,
      seconds = seconds,
    }
    summary.loss = summary.loss + (updated and loss or 0)
    summary.tokens, summary.seconds = summary.tokens + tokens, summary.seconds + seconds
    if not settings.disable_tqdm then
      local speed = summary.tokens / summary.seconds
      local text = "step %d/%d, loss %.4f, %.0f tokens/s"
      progress:update(step, text:format(step, settings.steps, loss, speed))
    end
  end
  if diverged or optimizer.updates == 0 then
    local what = diverged and "the loss is not finite" or "no gradient has been finite"
    errors.raise("npp.train: step %d: %s, so the adapter is not saved", done, what)
  end
  folder:finish(model)
  summary.loss, summary.skipped = summary.loss / optimizer.updates, optimizer.skipped
  return summary
end

---Trains the model's adapter, and writes it and metrics.jsonl into `output_dir`.
---@param given { model: npp.Model, data: npp.Dataset, [string]: any }
---@return npp.TrainingSummary
return function(given)
  local settings = read_settings(given)
  settings.model:set_dtype(settings.dtype)
  local summary = run_steps(settings)
  summary.eval = settings.eval_data
    and evaluate {
      model = settings.model,
      data = settings.eval_data,
      loss = settings.loss,
      disable_tqdm = settings.disable_tqdm,
    }
  return summary
end
