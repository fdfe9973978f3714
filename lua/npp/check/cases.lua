-- The table of op cases: launches of every op in kernels/ops.h, which any back end must get right.
-- Sizes are awkward on purpose, and the large ones cross the tiles and chunks of the kernels.
local operands = require "npp.check.operands"
local ops = require "npp.ops"

local floats, weight, integers = operands.floats, operands.weight, operands.integers
local given, keys, reused = operands.given, operands.keys, operands.reused

---@class npp.check.Case
---@field op string
---@field name string unique: the op, its operands and its attributes
---@field seed integer
---@field inputs (npp.check.Operand|false)[]
---@field attrs table as `ops.apply` takes them
---@field into? npp.check.Operand[] results that the op updates
---@field prepare? fun(inputs: any[]) fills in the inputs that depend on others
---@field exact? boolean every back end gives the same bits
---@field large? boolean a case with millions of multiplications
---@field floor? number the size below which errors count as absolute; by default the results' own

---@type npp.check.Case[]
local cases = {}

local FLOATS = { "f32", "bf16", "f16" }
local QUANTIZED = { "int8", "nf4", "fp4", "nf4_double", "fp4_double" }
local SHAPES = { { 0, 5 }, { 1, 1 }, { 3, 7 }, { 5, 64 }, { 33, 131 }, { 3, 4099 } }
local SALT = 0x9badcafe

---@param case npp.check.Case
---@return string
local function describe(case)
  local parts, attrs = {}, {}
  for i, operand in ipairs(case.inputs) do
    parts[i] = operand
        and ("%s[%s]%s"):format(
          operand.dtype,
          table.concat(operand.shape, "x"),
          operand.reused and "*" or ""
        )
      or "-"
  end
  for name, value in pairs(case.attrs) do
    value = type(value) == "table" and table.concat(value, "x") or value
    value = math.type(value) == "float" and ("%.3g"):format(value) or value
    attrs[#attrs + 1] = (" %s=%s"):format(name, value)
  end
  table.sort(attrs)
  return ("%s #%d (%s)%s"):format(
    case.op,
    case.seed,
    table.concat(parts, ", "),
    table.concat(attrs)
  )
end

local counts = {}

---@param op string
---@param inputs (npp.check.Operand|false)[]
---@param attrs? table
---@param case? table the other fields
local function add(op, inputs, attrs, case)
  counts[op] = (counts[op] or 0) + 1
  case = case or {}
  case.op, case.seed, case.inputs, case.attrs = op, counts[op], inputs, attrs or {}
  case.name = describe(case)
  cases[#cases + 1] = case
end

local function add_exact(op, inputs, attrs, into)
  add(op, inputs, attrs, { exact = true, into = into })
end

---The nth float type, going round. Counting from different places mixes the types of a case.
local function float(n)
  return FLOATS[(n - 1) % 3 + 1]
end

-- Filling, converting and moving elements ---------------------------------------------------------

for n, shape in ipairs(SHAPES) do
  local rows, cols = shape[1], shape[2]
  add_exact("fill", {}, { shape = shape, dtype = float(n), shift = -2.7 })
  add_exact("transpose", { floats(shape, float(n)) })
  add_exact("argmax", { floats(shape, float(n), -3, -1) }, { dtype = "i32" })
  local part = { rows, (cols + 2) // 3 }
  local offset = (cols - part[2]) // (n % 2 + 1)
  add_exact("columns", { floats(shape, float(n)) }, { shape = part, offset = offset })
  add_exact("columns_back", { floats(part, float(n)), false }, { shape = shape, offset = offset })
  add(
    "columns_back",
    { floats(part, float(n)), reused(floats(shape, float(n // 2))) },
    { shape = shape, offset = offset, dtype = float(n // 2) }
  )
end
add_exact("fill", {}, { shape = { 3, 11 }, dtype = "i32", shift = -7 })
add_exact("transpose", { integers({ 67, 35 }, -0x80000000, 0x7fffffff) })
add_exact("transpose", { floats({ 130, 257 }, "f32") })
add_exact(
  "argmax",
  { given({ 1, 5, 5, 2, -math.huge, -math.huge }, "f32", { 3, 2 }) },
  { dtype = "i32" }
)
add_exact("argmax", { floats({ 2, 50257 }, "bf16") }, { dtype = "i32" }) -- with many ties
for n, shape in ipairs { { 0, 5 }, { 9, 1 }, { 33, 7 }, { 33, 64 }, { 9, 4099 } } do
  local drawn_by = integers({ shape[1], 2 }, -0x80000000, 0x7fffffff)
  add_exact("argmax", { floats(shape, float(n)), drawn_by }, { dtype = "i32", scale = n })
end
add_exact(
  "columns",
  { floats({ 9, 192 }, "f32") },
  { shape = { 9, 64 }, offset = 128, dtype = "bf16" }
)

-- Halfway cases of bf16 and f16, the end of f16's range, and its subnormals.
local EDGES = { 257, 259, 2049, 2051, 65519, 65520, -1e30, 3e-6, 2e-8, math.huge }
for _, to in ipairs(FLOATS) do
  for _, from in ipairs(FLOATS) do
    add_exact("cast", { floats({ 7, 37 }, from) }, { dtype = to })
  end
  add_exact("cast", { given(EDGES) }, { dtype = to })
  add_exact("cast", { integers({ 3, 19 }, -3000, 3000) }, { dtype = to })
end
for n, from in ipairs { { 1, 1 }, { 1, 70 }, { 13, 1 } } do
  add_exact("cast", { floats(from, float(n)) }, { dtype = float(n + 1), shape = { 13, 70 } })
end
add_exact("cast", { floats { 0, 9 } }, { dtype = "bf16" })

for q, dtype in ipairs(QUANTIZED) do
  for n, shape in ipairs { { 1, 1 }, { 7, 9 }, { 4, 128 }, { 150, 131 } } do
    add_exact("quantize", { floats(shape, float(n + q)) }, { dtype = dtype })
    add("cast", { floats(shape, dtype) }, { dtype = float(n + q) })
  end
end

-- indices, rows of the table, columns
local LOOKUPS = { { 0, 5, 8 }, { 1, 1, 1 }, { 23, 7, 37 }, { 70, 300, 130 }, { 300, 5, 16 } }
for n, size in ipairs(LOOKUPS) do
  local count, rows, cols = table.unpack(size)
  local index, picked, whole = integers({ count }, -1, rows), { count, cols }, { rows, cols }
  add_exact("gather", { floats(whole, float(n)), index, false }, { dtype = float(n // 2) })
  add("gather", { floats(whole, float(n)), index, reused(floats(picked)) }, { dtype = "f32" })
  add("scatter_add", { floats(picked, float(n)), index, false }, { shape = whole })
  add(
    "scatter_add",
    { floats(picked, float(n)), index, reused(floats(whole)) },
    { shape = whole, dtype = "f32" }
  )
end
for n, index in ipairs { {}, { 4 }, { 9, -1, 0, 10, 3 }, { 1, 2, 3, 7, 6, 5, 0x7fffffff } } do
  local cols = ({ 4, 1, 64, 77 })[n]
  local into = { floats({ 10, cols }, float(n // 2 * 2)) }
  add_exact("scatter", { floats({ #index, cols }, float(n)), given(index, "i32") }, {}, into)
end

-- Elementwise arithmetic and sums -----------------------------------------------------------------

local UNARY = [[identity relu gelu gelu_tanh silu sigmoid log_sigmoid tanh exp log sqrt abs
  reciprocal]]
local POSITIVE = { log = true, sqrt = true, reciprocal = true }
local EXTREMES = { -1e4, -100, -20, -6, -1e-3, 0, 1e-3, 6, 20, 80 }

local function add_unary(x, gate, attrs, dy)
  add("unary", { x, gate }, attrs, { floor = 0.2 })
  local kept = { shape = x.shape, dtype = x.dtype, values = x.values, low = x.low, high = x.high }
  add("unary_back", { dy, kept, gate }, attrs, { floor = 1 })
end

local turn = 0
for fn in UNARY:gmatch "%S+" do
  turn = turn + 1
  local low, shape = POSITIVE[fn] and 0.1 or -5, { 5, 67 }
  add_unary(floats(shape, "f32", low, 5), false, { fn = fn }, floats(shape))
  add_unary(
    floats(shape, float(turn), low, 5),
    floats(shape, float(turn + 1)),
    { fn = fn, scale = 0.75, shift = 0.3, dtype = float(turn // 2) },
    floats(shape, float(turn + 2))
  )
  local extremes = POSITIVE[fn] and { 1e-12, 1e-3, 1, 1e3, 1e12 } or EXTREMES
  add_unary(given(extremes), false, { fn = fn }, floats { #extremes })
end
for n, shape in ipairs(SHAPES) do
  local dtype = float(n)
  local attrs = { fn = n % 2 == 0 and "silu" or "gelu_tanh" }
  add_unary(reused(floats(shape, dtype)), floats(shape, dtype), attrs, reused(floats(shape, dtype)))
  add("binary", { reused(floats(shape, dtype)), floats(shape, float(n // 2)) }, { fn = "add" })
  for _, to in ipairs { { 1, 1 }, { 1, shape[2] }, { shape[1], 1 } } do
    add("sum", { floats(shape, dtype), false }, { shape = to, dtype = "f32" }, { floor = 10 })
    add(
      "sum",
      { floats(shape, "f32", 0, 1), reused(floats(to, dtype, 0, 1)) },
      { shape = to, dtype = dtype }
    )
  end
  local drop = { dropout = n / 10, salt = SALT + n }
  add("dropout", { floats(shape, dtype), keys(shape[1]), false }, drop)
  add("dropout", { floats(shape, dtype), keys(shape[1]), reused(floats(shape, dtype)) }, drop)
end
add("sum", { floats({ 1500, 19 }, "bf16", 0, 1), false }, { shape = { 1, 19 }, dtype = "f32" })
add("sum", { floats { 4, 9 }, floats { 4, 9 } }, { shape = { 4, 9 } })

local FULL, ROW, COLUMN, ONE = { 9, 37 }, { 1, 37 }, { 9, 1 }, { 1, 1 }
local PAIRS = { { FULL, FULL }, { FULL, ROW }, { COLUMN, FULL }, { ONE, FULL }, { ROW, COLUMN } }
for f, fn in ipairs { "add", "subtract", "multiply", "divide", "maximum", "minimum", "less" } do
  for n, pair in ipairs(PAIRS) do
    local b = floats(pair[2], float(n * f), fn == "divide" and 0.2 or nil)
    add("binary", { floats(pair[1], float(n)), b }, { fn = fn })
  end
end
add_exact("binary", { given { 1, 2, 3 }, given { 2, 2, 2 } }, { fn = "less" })

-- Norms and rotary positions ----------------------------------------------------------------------

local NORMED = { { 0, 8 }, { 1, 3 }, { 3, 7 }, { 70, 64 }, { 9, 576 }, { 5, 1031 }, { 2, 8200 } }
for n, shape in ipairs(NORMED) do
  local cols = { shape[2] }
  for _, center in ipairs { true, false } do
    local plain = { center = center, epsilon = 0.01 }
    local mixed = { center = center, epsilon = 1e-5, dtype = float(n + 1) }
    local x, gain = floats(shape, float(n), -1, 3), floats(cols, float(n + 2), 0.5, 1.5)
    add("norm", { floats(shape), false, false }, plain)
    add("norm", { x, gain, center and floats(cols, float(n)) }, mixed)
    add("norm_back", { floats(shape), floats(shape), false, false }, plain, { floor = 1 })
    local addend = reused(floats(shape, mixed.dtype))
    add("norm_back", { floats(shape, float(n + 2)), x, gain, addend }, mixed)
  end
end
-- A mean far above the spread, which a variance of the form E[x^2] - E[x]^2 gets wrong.
add(
  "norm",
  { floats({ 4, 96 }, "f32", 38, 42), false, floats { 96 } },
  { center = true, epsilon = 1e-5 }
)
add("norm", { floats({ 2, 40 }, "f32", 0, 0), floats { 40 }, false }, { epsilon = 1e-6 })

for _, size in ipairs { { 0, 4, 9 }, { 1, 1, 0 }, { 37, 5, 500 }, { 70, 64, 131071 } } do
  local positions, frequencies = integers({ size[1] }, 0, size[3]), floats({ size[2] }, "f32", 0, 1)
  add("rope_table", { positions, frequencies }, { scale = 1.25, dtype = "f32" })
end
-- tokens, heads, head size, pairs
for n, size in ipairs {
  { 0, 2, 8, 4 },
  { 1, 1, 2, 1 },
  { 7, 3, 10, 5 },
  { 33, 9, 64, 32 },
  { 5, 2, 80, 10 },
  { 3, 2, 256, 128 },
} do
  local tokens, heads, d, half = table.unpack(size)
  local shape, angles = { tokens, heads * d }, floats({ tokens, 2 * half }, "f32", -1, 1)
  add("rope", { floats(shape), angles }, { heads = heads, dtype = float(n) })
  add(
    "rope",
    { reused(floats(shape, float(n + 1))), angles },
    { heads = heads, inverse = n % 3 > 0 }
  )
  local attrs = { heads = heads, inverse = n % 2 > 0, interleaved = true }
  add("rope", { reused(floats(shape, float(n))), angles }, attrs)
end

-- Matrix products ---------------------------------------------------------------------------------

---Adds the three products of one layer.
---@param size integer[] tokens, outputs, inputs
---@param layer table the types of w, x, y and bias; compute, rank, addend, dropout, scale, frozen;
---  starts, groups, offset
local function add_layer(size, layer)
  local t, n, k = table.unpack(size)
  local compute, rank = layer.compute or "f32", layer.rank
  local from, to = layer.x or compute, layer.y or compute
  local all = n * (layer.groups or 1)
  local w, token_keys = weight(all, k, layer.w or compute), layer.dropout ~= nil and keys(t)
  local function launch(op, inputs, result, dtype)
    local addend = layer.addend ~= nil and floats(result, dtype)
    inputs[#inputs + 1] = layer.addend == "reused" and reused(floats(result, dtype)) or addend
    local attrs = { compute = compute, dtype = dtype, scale = layer.scale }
    attrs.dropout, attrs.salt = layer.dropout, layer.dropout and SALT
    inputs[#inputs + 1] = layer.starts and given(layer.starts, "i32")
    attrs.groups, attrs.offset = layer.groups, layer.offset
    add(op, inputs, attrs, { large = t * n * k > 3e6 or nil, floor = t * n * k < 9 and 1 or nil })
  end
  local u = rank ~= nil and floats({ t, rank }, compute)
  local v = rank ~= nil and weight(all, rank, "f32")
  local bias = layer.bias ~= nil and floats({ all }, layer.bias)
  launch("linear", { floats({ t, k }, from), w, token_keys, u, v, bias }, { t, n }, to)
  launch("linear_dx", { floats({ t, n }, to), w, token_keys }, { t, k }, from)
  if not layer.frozen then
    launch(
      "linear_dw",
      { floats({ t, n }, to), floats({ t, k }, from), token_keys },
      { all, k },
      "f32"
    )
  end
end

local LAYERS = { { 0, 5, 7 }, { 1, 3, 1 }, { 1, 70, 131 }, { 7, 33, 17 }, { 67, 96, 128 } }
for c, compute in ipairs(FLOATS) do
  for _, size in ipairs(LAYERS) do
    add_layer(size, { compute = compute })
    add_layer(size, {
      compute = compute,
      w = float(c + 1),
      x = "f32",
      y = "f32",
      rank = 3,
      bias = float(c + 2),
      addend = "reused",
      scale = 0.5,
    })
  end
  add_layer({ 35, 50, 77 }, { compute = compute, dropout = 0.3, rank = 16, addend = "apart" })
  -- The two halves of an adapter: few outputs with dropout, and few inputs.
  for _, size in ipairs { { 1, 4, 64 }, { 37, 3, 75 }, { 130, 16, 576 }, { 70, 64, 200 } } do
    local t, rank, width = table.unpack(size)
    add_layer(size, { compute = compute, w = "f32", dropout = 0.1, scale = 2, addend = "reused" })
    add_layer({ t, width, rank }, { compute = compute, w = "f32", y = "f32" })
  end
  for q, dtype in ipairs(QUANTIZED) do
    local frozen = { compute = compute, w = dtype, frozen = true }
    add_layer(({ { 1, 37, 75 }, { 2, 48, 192 }, { 0, 9, 20 } })[(q + c) % 3 + 1], frozen)
    frozen.rank, frozen.bias, frozen.addend = 8, "f32", "reused"
    add_layer({ 19, 150, 131 }, frozen)
    frozen.y, frozen.rank, frozen.dropout = "f32", 16, q == c and 0.2 or nil
    add_layer({ 40, 80, 256 }, frozen)
  end
end
add_layer({ 270, 300, 530 }, { rank = 16, bias = "f32", addend = "reused" })
add_layer({ 1100, 16, 330 }, { compute = "bf16", w = "f32", dropout = 0.05 })
add_layer({ 260, 320, 576 }, { compute = "bf16", w = "nf4", rank = 16, frozen = true })
add_layer(
  { 131, 1090, 200 },
  { compute = "bf16", w = "int8", y = "f32", addend = "reused", frozen = true }
)
add_layer({ 70, 45, 2200 }, { w = "nf4_double", frozen = true })
add_layer({ 530, 70, 140 }, { compute = "f16", w = "int8", bias = "f16", frozen = true })
add_layer({ 1, 600, 576 }, { compute = "bf16", w = "int8", rank = 16, frozen = true })
add_layer({ 7, 21, 1096 }, { compute = "f16", w = "int8", addend = "apart", frozen = true })
add_layer({ 40, 72, 24 }, { compute = "f16", rank = 32, bias = "f16", addend = "apart" })
-- Round sizes, which tiles finish in their registers; the last of their panels is a narrow one.
for _, compute in ipairs { "f32", "bf16" } do
  add_layer({ 22, 16, 96 }, { compute = compute, w = "f32", dropout = 0.2, addend = "reused" })
  add_layer({ 22, 112, 16 }, { compute = compute, w = "f32", scale = 2, addend = "apart" })
  for _, w in ipairs { "nf4_double", "int8", "bf16" } do
    add_layer({ 15, 48, 96 }, { compute = compute, w = w, rank = 4, scale = 2, frozen = true })
  end
end
-- Adapters whose sums are long enough for a GPU to split among its blocks.
add_layer({ 3100, 12, 40 }, { compute = "bf16", w = "f32", dropout = 0.1, addend = "reused" })
add_layer({ 5, 20, 3080 }, { compute = "f16", w = "f32", dropout = 0.1, addend = "apart" })
add_layer({ 5, 3080, 4 }, { compute = "bf16", w = "f32" })

-- Attention ---------------------------------------------------------------------------------------

---@class npp.check.Attention
---@field causal? boolean
---@field dropout? number
---@field sharpness? number
---@field window? integer
---@field softcap? number
---@field distance? integer of a bias
---@field hidden? boolean
---@field places? boolean
---@field dlse? boolean

---Adds attention and its gradients.
---@param rows (integer|integer[])[] a row's length, or { queries, keys, unused keys after them }
---@param shape integer[] heads, key heads, head size
---@param compute string
---@param settings? npp.check.Attention
local function add_attention(rows, shape, compute, settings)
  settings = settings or {}
  local heads, kv_heads, d = table.unpack(shape)
  local list, t, s, scores = {}, 0, 0, 0
  for _, row in ipairs(rows) do
    local queries, seen, unused = table.unpack(type(row) == "table" and row or { row, row })
    table.move({ t, queries, s, seen }, 1, 4, #list + 1, list)
    t, s, scores = t + queries, s + seen + (unused or 0), scores + queries * seen
  end
  local q, k = floats({ t, heads * d }, compute), floats({ s, kv_heads * d }, compute)
  local spans, token_keys = given(list, "i32", { #rows, 4 }), settings.dropout ~= nil and keys(t)
  local attrs = {
    compute = compute,
    heads = heads,
    kv_heads = kv_heads,
    scale = (settings.sharpness or 1) / math.sqrt(d),
    causal = settings.causal ~= false,
    dropout = settings.dropout,
    salt = settings.dropout and SALT,
    window = settings.window,
    softcap = settings.softcap,
  }
  local bias = settings.distance ~= nil and floats { heads, 2 * settings.distance + 1 }
  local hidden = settings.hidden ~= nil and operands.integers({ s }, 0, 1)
  local places = settings.places ~= nil and operands.integers({ t }, 0, 12)
  local dlse = settings.dlse ~= nil and floats { t, heads }
  local large = scores * heads * d > 3e6 or nil
  add("attention", { q, k, k, spans, token_keys, bias, hidden, places }, attrs, { large = large })
  -- Any o will do. The real one is rounded differently by each kernel, so it is not one input.
  local backward = { q, q, k, k, q, false, spans, token_keys, bias, hidden, places, dlse }
  for _, op in ipairs { "attention_back", bias and "attention_bias_back" or nil } do
    add(op, backward, attrs, {
      large = large,
      prepare = function(inputs)
        local forward = { inputs[2], inputs[3], inputs[4], table.unpack(inputs, 7, 11) }
        local _ <close>, lse = ops.apply("attention", forward, attrs)
        inputs[6] = lse
      end,
    })
  end
end

for c, compute in ipairs(FLOATS) do
  add_attention({}, { 2, 1, 8 }, compute)
  add_attention({ 1 }, { 2, 2, 16 }, compute)
  add_attention({ 5, 1, 35, 17 }, { 6, 2, 12 }, compute)
  add_attention({ 70, 3 }, { 3, 1, 64 }, compute, { dropout = 0.25 })
  add_attention(
    { { 9, 40 }, { 33, 2 } },
    { 2, 2, 32 },
    compute,
    { causal = false, dropout = c > 1 and 0.1 or nil }
  )
  -- As over a cache: few queries see many keys, and some keys belong to no row.
  add_attention({ { 1, 150, 10 }, { 7, 70, 1 }, { 1, 1, 4 } }, { 4, 2, 64 }, compute)
  add_attention({ 75, 2 }, { 2, 1, 16 }, compute, { window = 9, softcap = 1.5, dropout = 0.2 })
  add_attention({ 40, { 3, 30 } }, { 4, 2, 12 }, compute, { distance = 20, dlse = true })
  add_attention(
    { 70, 1 },
    { 2, 2, 8 },
    compute,
    { causal = false, window = 6, distance = 2, hidden = true, dropout = 0.1 }
  )
  add_attention(
    { { 20, 13 }, { 3, 0 }, { 0, 2 } },
    { 2, 1, 16 },
    compute,
    { causal = c == 1, places = true, distance = 5, dlse = true }
  )
  add_attention({ { 3, 0 }, { 0, 2 }, 5 }, { 1, 1, 8 }, compute, { causal = false, dlse = true })
  for n, d in ipairs { 8, 10, 24, 40, 80, 96, 128, 160, 256 } do
    if d == 128 or (n + c) % 3 > 0 then
      add_attention({ 19, d == 128 and 66 or 34 }, { 2, n % 2 + 1, d }, compute)
    end
  end
end
add_attention({ 50 }, { 2, 1, 16 }, "f32", { sharpness = 8 })
add_attention({ 20 }, { 1, 1, 8 }, "f32", { sharpness = -40 })
add_attention({ 140 }, { 1, 1, 64 }, "f16")
add_attention({ 270, 128 }, { 2, 1, 64 }, "bf16")
add_attention({ 530 }, { 1, 1, 16 }, "f32", { dropout = 0.1 })
add_attention({ { 135, 300, 3 } }, { 1, 1, 128 }, "bf16")
add_attention({ { 1, 2100 } }, { 3, 1, 32 }, "bf16")
-- Windows that leave whole tiles unseen.
add_attention({ 600 }, { 1, 1, 8 }, "f32", { window = 40, dropout = 0.1 })
add_attention({ 420, 30 }, { 2, 1, 8 }, "bf16", { causal = false, window = 33, distance = 16 })
add_attention({ { 2, 700 } }, { 2, 1, 128 }, "bf16", { window = 100, softcap = 2 })
add_attention({ 40 }, { 1, 1, 256 }, "f16", { window = 7 })
-- More rows than a warp has lanes.
add_attention({ ("\2\1\3"):rep(12):byte(1, -1) }, { 1, 1, 8 }, "f16")

-- Log-probabilities -------------------------------------------------------------------------------

-- tokens, vocabulary, width
for n, size in ipairs {
  { 0, 9, 4 },
  { 1, 2, 1 },
  { 5, 67, 24 },
  { 37, 515, 50 },
  { 3, 50257, 8 },
  { 270, 2100, 16 },
  { 4099, 3, 2 },
} do
  local t, v, k = table.unpack(size)
  local beyond = t > 3 and v // 8 or 0
  local targets, large = integers({ t }, -beyond, v - 1 + beyond), t * v * k > 3e6 or nil
  for c, compute in ipairs(large and { "f32", "bf16" } or FLOATS) do
    local bias = (n + c) % 2 == 0 and floats({ v }, float(n))
    local inputs = { floats({ t, k }, compute), weight(v, k, float(c + n % 2)), bias, targets }
    local attrs =
      { compute = compute, slope = (n + c) % 4 > 0, dtype = n % 2 == 0 and "f32" or compute }
    attrs.softcap = (n + c) % 3 == 1 and 1.5 or nil
    add("token_logprobs", inputs, attrs, { large = large })
  end
  if not large then
    local dtype = float(n)
    add("pick_logits", { floats({ t, v }, dtype, -9, 9), targets }, { dtype = "f32" })
    add(
      "pick_logits_back",
      { floats { t, 2 }, reused(floats({ t, v }, dtype, -9, 9)), targets },
      { dtype = dtype }
    )
  end
end
-- Logits whose exponentials overflow, and targets at both ends and just beyond them.
local ENDS = given({ 0, 299, -1, 300, -100 }, "i32")
add(
  "token_logprobs",
  { floats { 5, 16 }, weight(300, 16), floats({ 300 }, "f32", 95, 100), ENDS },
  { slope = true }
)
for _, offset in ipairs { 0, 1, 299 } do
  local logits = floats({ 5, 300 }, "f32", 95, 100)
  add("pick_logits", { logits, ENDS }, { offset = offset })
  add("pick_logits_back", { floats { 5, 2 }, logits, ENDS }, { offset = offset })
end

for n, dtype in ipairs { "f32", "bf16", "f16", table.unpack(QUANTIZED) } do
  add("row_squares", { weight(5, 131, dtype) })
  add("row_squares", { weight(n, n % 2 == 0 and 2112 or 3, dtype) })
end

-- Experts -----------------------------------------------------------------------------------------

---Floats of few values, so that many are equal.
local function levels(rows, cols, count)
  local values = {}
  for i = 1, rows * cols do
    values[i] = i * i * 7 // 11 % count
  end
  return given(values, "f32", { rows, cols })
end

for n, shape in ipairs { { 0, 5 }, { 1, 1 }, { 3, 7 }, { 5, 64 }, { 70, 19 } } do
  local t, e = table.unpack(shape)
  local spans = given(
    { 0, t // 3, 0, 1, t // 3, 0, 0, 1, t // 3, t - t // 3, 0, 1 },
    "i32",
    { 3, 4 }
  )
  add_exact("rank", { floats(shape) })
  add_exact("rank", { levels(t, e, 3) })
  add_exact("rank", { levels(t, e, 4), spans })
  add_exact("dispatch", { levels(t, e, 2), n % 2 == 1 and keys(t) }, { shape = shape })
  add_exact("dispatch", { levels(t, e, 3), n % 2 == 0 and keys(t) }, { shape = { t, 2 } })
  add_exact("noise", { keys(t) }, { shape = shape, salt = SALT })
end

local STARTS = { 0, 3, 3, 4, 141, 150 } -- an empty group, one past a tile, and rows in none
for c, compute in ipairs(FLOATS) do
  local all = { compute = compute, starts = STARTS, groups = 5, offset = 0 }
  local some = { compute = compute, starts = STARTS, groups = 3, offset = 1, rank = 3 }
  some.bias, some.addend, some.scale, some.dropout = float(c + 1), "reused", 0.5, 0.3
  add_layer({ 153, 9, 5 }, all)
  add_layer({ 153, 24, 40 }, some)
  add_layer({ 0, 3, 2 }, { compute = compute, starts = { 0, 0 }, groups = 1, offset = 0 })
  local wide = { compute = compute, starts = { 1, 4, 6 }, groups = 2, offset = 0, addend = true }
  wide.w, wide.y = float(c + 1), "f32"
  add_layer({ 7, 136, 67 }, wide)
end
for n, dtype in ipairs(QUANTIZED) do
  local layer = { compute = float(n), w = dtype, frozen = true, starts = { 0, 2, 2, 13 } }
  layer.groups, layer.offset = 3, 0
  add_layer({ 13, 72, 128 }, layer) -- the last matrix starts inside the second nested block
  add_layer({ 13, 16, 12 }, layer)
end

require "npp.check.grid_cases"(add)
require "npp.check.int8_cases"(add)

-- The optimizer -----------------------------------------------------------------------------------

for n, count in ipairs { 1, 7, 256, 4099, 70001 } do
  local shape = { count }
  add("sum_squares", { floats(shape), n % 2 == 0 and reused(floats({ 1 }, "f32", 1, 9)) })
  local hyper = given { 0.5, 0.1, 0.01, 0.98, 0.3, 0.7, n % 2 == 0 and 0.1 or 1e-8 }
  local state = { floats(shape), floats(shape), floats(shape), floats(shape, "f32", 0.01, 1) }
  add("adamw", { hyper }, {}, { into = state, floor = count == 1 and 1 or nil })
end
add("sum_squares", { floats { 0, 4 }, floats { 1 } })

return cases
