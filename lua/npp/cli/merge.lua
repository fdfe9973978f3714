-- `npplua merge`: folds an adapter into its base model, and writes a checkpoint of its own.
local argparse = require "argparse"
local errors = require "npp.errors"
local npp = require "npp"
local sources = require "npp.source"

local merge = {}

local QUANTIZED = { "int8", "nf4", "fp4" }

---@param words string[]
---@return table
local function parse(words)
  local parser = argparse("npplua merge", "Writes a model with an adapter folded into its weights.")
  parser:argument("source", "an adapter, or a model to convert: a folder or a Hub name")
  parser:argument("output", "the folder to write")
  parser:option("--base", "the adapter's base model (default: the one that it names)")
  parser:option("--revision", "of the base model")
  parser:option("--base-quantize", "how the base was quantized in training"):choices(QUANTIZED)
  parser:flag("--base-double-quant", "and whether its scales were, too")
  parser:flag("--original-weights", "merge into the float weights, though the base was quantized")
  parser:option("--quantize", "write a bitsandbytes checkpoint"):choices(QUANTIZED)
  parser:flag("--double-quant", "and quantize its scales too")
  parser:option("--dtype", "of the float weights", "auto"):choices { "auto", "f32", "bf16", "f16" }
  parser:option("--max-shard-size", "as in 500MB or 2GiB", "5GB")
  parser:option("--prompt", "the text that the logit drift is measured on")
  parser:flag("--copy-tokenizer", "copy the tokenizer's files without reading them")
  function parser:error(problem)
    io.stderr:write(self:get_usage(), "\nnpplua: ", problem, "\n")
    os.exit(2, true)
  end
  return parser:parse(words)
end

---@param words string[]
---@return integer status
function merge.main(words)
  local args = parse(words)
  local adapter = sources.open(args.source):json "adapter_config.json"
  if args.base and not adapter then
    errors.raise("%s has no adapter_config.json, so it takes no --base", args.source)
  end
  local base = args.base or not adapter and args.source or adapter.base_model_name_or_path
  if type(base) ~= "string" or base == "" then
    errors.raise("%s does not name its base model: give --base", args.source)
  end
  local model <close> = npp.load(base, {
    revision = args.revision or not args.base and adapter and adapter.revision or nil,
    quantize = args.base_quantize,
    double_quant = args.base_double_quant,
    tokenizer = not args.copy_tokenizer,
    dtype = "f32",
    devices = { "cpu:0" },
  })
  if adapter then
    model:load_adapter(args.source)
  end
  model:save_merged(args.output, {
    quantize = args.quantize,
    double_quant = args.double_quant,
    dtype = args.dtype,
    original_weights = args.original_weights,
    max_shard_size = args.max_shard_size,
    prompt = args.prompt,
  })
  return 0
end

return merge
