-- Adapters trained here, judged by a live transformers + peft: on tiny checkpoints of each family,
-- and on real models from the Hub. It is opt-in; see tests/reference/README.md.
local fixtures = require "support.fixtures"
local json = require "npp.json"
local npp = require "npp"
local numbers = require "support.numbers"
local shell = require "support.shell"

local python = os.getenv "NPP_PYTHON" or "python3"

local TEXTS = {
  "The river ran low that summer, and the mill stood still until the first rains of October.",
  "Why is the sky blue? Short waves of light scatter more than long ones.",
  "Measure twice, cut once.",
}
TEXTS[4] = table.concat(TEXTS, "\n"):rep(7, "\n\n") -- over 300 tokens: several tiles of attention

local ALL_LINEAR = { r = 4, lora_alpha = 8, lora_dropout = 0.1, target_modules = "all-linear" }

local CASES = {
  { "opt", lora = { bias = "all" } },
  { "opt-postnorm", quantize = "int8" },
  {
    "gpt2",
    quantize = "nf4",
    lora = { bias = "lora_only", target_modules = { "c_proj", "lm_head" } },
  },
  { "gpt2", quantize = "fp4", double_quant = true },
  { "llama", quantize = "int8", lora = { use_rslora = true, layers_to_transform = { 0, 2 } } },
  {
    "llama-untied",
    lora = { target_modules = [[.*\.(q|up)_proj|lm_head]], exclude_modules = { "1.mlp.up_proj" } },
  },
  { "distilbert/distilgpt2" },
  { "distilbert/distilgpt2", quantize = "int8" },
  { "distilbert/distilgpt2", quantize = "nf4", double_quant = true },
  { "HuggingFaceTB/SmolLM2-135M-Instruct" },
  { "HuggingFaceTB/SmolLM2-135M-Instruct", quantize = "int8" },
  { "HuggingFaceTB/SmolLM2-135M-Instruct", quantize = "nf4" },
}

local function judge(folder, request)
  json.write(folder .. "/request.json", request)
  local output, status =
    shell.run(("%s tests/reference/judge.py %s"):format(python, shell.quote(folder)))
  assert(status == 0, output)
  local answer = fixtures.lists(folder .. "/answer.safetensors")
  local loss, logits = answer.loss[1], answer.logits
  answer.loss, answer.logits = nil, nil
  return loss, logits, answer
end

describe("peft loads our adapter and gives our numbers:", function()
  for _, case in ipairs(CASES) do
    local title = ("%s, %s%s"):format(
      case[1],
      case.quantize or "float",
      case.double_quant and " double" or ""
    )
    it(title, function()
      local is_real = case[1]:find "/"
      local options = {
        quantize = case.quantize,
        double_quant = case.double_quant,
        devices = { "cpu:0", "cpu:1" },
      }
      local model <close> = fixtures.model(case[1], options)
      local rows = {}
      for i, row in
        ipairs(
          is_real and npp.data.from(TEXTS, { tokenizer = model.tokenizer }):batches(#TEXTS)()
            or fixtures.rows
        )
      do
        rows[i] = { input_ids = row.input_ids, labels = row.labels or row.input_ids }
      end
      model:add_lora(case.lora or ALL_LINEAR)
      local untrained = npp.pipeline(model):evaluate(rows)
      local _, folder =
        fixtures.train(model, rows, { max_steps = 3, learning_rate = is_real and 5e-4 or 1e-2 })
      local logits, step =
        fixtures.logits(model, { rows[1] }), fixtures.step(model, rows, { dropout = false })
      assert(step.loss < untrained - 0.01, "the adapter has learnt nothing")

      local request = {
        model = model.name,
        quantize = case.quantize,
        double_quant = case.double_quant,
        rows = rows,
      }
      local their_loss, their_logits, their_gradients = judge(folder, request)
      local tolerance = is_real and 1e-3 or 1e-4
      assert.near(their_loss, step.loss, tolerance)
      local logits_error = numbers.assert_near(their_logits, logits, 1e-4, "logits")
      local gradient_error = fixtures.assert_gradients(their_gradients, step.gradients, tolerance)
      local figures =
        "\n%s: loss %.6f against %.6f; relative error of logits %.1e, of gradients %.1e"
      print(figures:format(title, step.loss, their_loss, logits_error, gradient_error))
    end)
  end
end)
