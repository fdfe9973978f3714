-- What each op means, written from kernels/ops.h in plain Lua over doubles.
--
-- A matrix is a flat list with `rows`, `cols`, `shape` and `dtype`. A definition takes the attrs
-- and the inputs, and returns the results. Rows and columns count from 0.
local numbers = require "support.numbers"

local ops = {}

-- Past this many multiplications, a product is computed at every 17th element only. No such
-- product's width is a multiple of 17, so those still fall in every row and column.
local FULL_PRODUCT, SAMPLE = 1e6, 17

local function build(shape, dtype, element, stride)
  local y = numbers.matrix({}, shape, dtype)
  for at = 0, y.rows * y.cols - 1, stride or 1 do
    y[at + 1] = element(at // y.cols, at % y.cols, at + 1)
  end
  return y
end

-- The element of a matrix whose dimensions of 1 are repeated; 0 if it is absent.
local function get(x, row, col)
  return x and x[row % x.rows * x.cols + col % x.cols + 1] or 0
end

local function dot(a, a_at, a_step, b, b_at, b_step, count)
  local sum = 0.0
  for n = 0, count - 1 do
    sum = sum + a[a_at + n * a_step] * b[b_at + n * b_step]
  end
  return sum
end

local function dot_rows(a, a_row, b, b_row)
  return dot(a, a_row * a.cols + 1, 1, b, b_row * b.cols + 1, 1, a.cols)
end

local function mix(x)
  x = x & 0xffffffff
  x = (x ~ x >> 16) * 0x85ebca6b & 0xffffffff
  x = (x ~ x >> 13) * 0xc2b2ae35 & 0xffffffff
  return x ~ x >> 16
end

-- What dropout multiplies an element by.
local function kept(attrs, keys, row, col, head)
  if not keys then
    return 1
  end
  local stream = mix(keys[row + 1] ~ mix(attrs.salt + (head or 0) * 0x9e3779b9))
  local bits = mix(stream + col // 2 * 0x9e3779b9) >> col % 2 * 16 & 0xffff
  return bits >= math.floor(attrs.dropout * 65536) and 1 / (1 - attrs.dropout) or 0
end

function ops.fill(attrs)
  return build(attrs.shape, attrs.dtype, function()
    return attrs.shift
  end)
end

function ops.cast(attrs, x)
  return build(attrs.shape or x.shape, attrs.dtype, function(row, col)
    return get(x, row, col)
  end)
end

function ops.transpose(_, x)
  return build({ x.cols, x.rows }, x.dtype, function(row, col)
    return get(x, col, row)
  end)
end

local function sigmoid(x)
  return 1 / (1 + math.exp(-x))
end

-- By the series whose terms all have one sign.
local function erf(x)
  if math.abs(x) > 6 then
    return x > 0 and 1 or -1
  end
  local term, sum = x, x
  for n = 1, 120 do
    term = term * 2 * x * x / (2 * n + 1)
    sum = sum + term
  end
  return 2 / math.sqrt(math.pi) * math.exp(-x * x) * sum
end

-- stylua: ignore
local FUNCTIONS = {
  identity = function(x) return x end,
  relu = function(x) return math.max(x, 0) end,
  gelu = function(x) return x * (1 + erf(x / math.sqrt(2))) / 2 end,
  gelu_tanh = function(x) return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x ^ 3)) end,
  silu = function(x) return x * sigmoid(x) end,
  sigmoid = sigmoid,
  log_sigmoid = function(x) return math.min(x, 0) - math.log(1 + math.exp(-math.abs(x))) end,
  tanh = function(x) return 2 * sigmoid(2 * x) - 1 end,
  exp = math.exp,
  log = math.log,
  sqrt = math.sqrt,
  abs = math.abs,
  reciprocal = function(x) return 1 / x end,
  add = function(a, b) return a + b end,
  subtract = function(a, b) return a - b end,
  multiply = function(a, b) return a * b end,
  divide = function(a, b) return a / b end,
  maximum = math.max,
  minimum = math.min,
  less = function(a, b) return a < b and 1 or 0 end,
}

function ops.unary(attrs, x, gate)
  return build(x.shape, attrs.dtype, function(_, _, at)
    return FUNCTIONS[attrs.fn](x[at] * attrs.scale + attrs.shift) * (gate and gate[at] or 1)
  end)
end

function ops.unary_back(attrs, dy, x, gate)
  local f = FUNCTIONS[attrs.fn]
  local dx = build(x.shape, attrs.dtype, function(_, _, at)
    local z = x[at] * attrs.scale + attrs.shift
    local step = z == 0 and 1e-7 or math.abs(z) * 1e-6
    local slope = attrs.fn == "relu" and z == 0 and 0 or (f(z + step) - f(z - step)) / (2 * step)
    return dy[at] * slope * attrs.scale * (gate and gate[at] or 1)
  end)
  local dgate = gate and ops.unary(attrs, x, dy)
  return dx, dgate and numbers.matrix(dgate, gate.shape, gate.dtype) or nil
end

function ops.binary(attrs, a, b)
  local rows, cols = a.rows == 1 and b.rows or a.rows, math.max(a.cols, b.cols)
  return build(#a.shape == 1 and { cols } or { rows, cols }, attrs.dtype, function(row, col)
    return FUNCTIONS[attrs.fn](get(a, row, col), get(b, row, col))
  end)
end

local function start_from(addend, shape, dtype)
  return build(shape, dtype, function(row, col)
    return get(addend, row, col)
  end)
end

function ops.sum(attrs, x, addend)
  local y = start_from(addend, attrs.shape, attrs.dtype)
  for at = 0, #x - 1 do
    local to = at // x.cols % y.rows * y.cols + at % x.cols % y.cols + 1
    y[to] = y[to] + x[at + 1]
  end
  return y
end

function ops.argmax(attrs, x, keys)
  local function score(row, col)
    if not keys then
      return get(x, row, col)
    end
    local luck = mix(mix(col ~ keys[2 * row + 1]) + keys[2 * row + 2])
    return get(x, row, col) * attrs.scale - math.log(-math.log(1 - (luck + 0.5) / 2 ^ 32))
  end
  return build({ x.rows }, "i32", function(_, row)
    local best = 0
    for col = 1, x.cols - 1 do
      best = score(row, col) > score(row, best) and col or best
    end
    return best
  end)
end

function ops.rank(_, x, spans)
  local first, last = {}, {}
  for at = 1, spans and #spans or 0, 4 do
    for row = spans[at], spans[at] + spans[at + 1] - 1 do
      first[row], last[row] = spans[at], spans[at] + spans[at + 1] - 1
    end
  end
  return build(x.shape, "f32", function(row, col, at)
    local before = 0
    for other = first[row] or 0, last[row] or x.cols - 1 do
      local place = (spans and other * x.cols + col or row * x.cols + other) + 1
      before = before + ((x[place] > x[at] or x[place] == x[at] and place < at) and 1 or 0)
    end
    return before
  end)
end

function ops.dispatch(attrs, chosen, keys)
  local function empty()
    return build(attrs.shape, "i32", function()
      return -1
    end)
  end
  local rows, cells, mixed, starts, count = empty(), empty(), empty(), { 0 }, 0
  for col = 0, chosen.cols - 1 do
    for row = 0, chosen.rows - 1 do
      if get(chosen, row, col) ~= 0 and count < #rows then
        count = count + 1
        rows[count], cells[count] = row, row * chosen.cols + col
        mixed[count] = keys and (mix(keys[row + 1] + col * 0x9e3779b9) ~ 1 << 31) - (1 << 31)
      end
    end
    starts[col + 2] = count
  end
  starts = numbers.matrix(starts, { #starts }, "i32")
  return table.unpack({ rows, cells, starts, mixed }, 1, keys and 4 or 3)
end

function ops.noise(attrs, keys)
  return build(attrs.shape, "f32", function(row, col)
    return ((mix(mix(keys[row + 1] ~ mix(attrs.salt)) + col * 0x9e3779b9) >> 9) + 0.5) / 2 ^ 23
  end)
end

function ops.columns(attrs, x)
  return build(attrs.shape, attrs.dtype, function(row, col)
    return get(x, row, attrs.offset + col)
  end)
end

function ops.columns_back(attrs, dy, addend)
  return build(attrs.shape, attrs.dtype, function(row, col)
    local from = col - attrs.offset
    return get(from >= 0 and from < dy.cols and dy, row, from) + get(addend, row, col)
  end)
end

function ops.gather(attrs, source, index, addend)
  return build({ #index, source.cols }, attrs.dtype, function(row, col)
    local from = index[row + 1]
    return get(from >= 0 and from < source.rows and source, from, col) + get(addend, row, col)
  end)
end

local function scatter_rows(y, x, index, keep)
  for row, to in ipairs(index) do
    for col = 1, to >= 0 and to < y.rows and y.cols or 0 do
      y[to * y.cols + col] = keep * y[to * y.cols + col] + x[(row - 1) * x.cols + col]
    end
  end
  return y
end

function ops.scatter_add(attrs, x, index, addend)
  return scatter_rows(start_from(addend, attrs.shape, attrs.dtype), x, index, 1)
end

function ops.scatter(attrs, x, index)
  return scatter_rows(attrs.into[1], x, index, 0)
end

function ops.dropout(attrs, x, keys, addend)
  return build(x.shape, attrs.dtype, function(row, col, at)
    return x[at] * kept(attrs, keys, row, col) + get(addend, row, col)
  end)
end

local function row_means(x, element)
  local means = {}
  for at = 1, #x do
    local row = (at - 1) // x.cols
    means[row] = (means[row] or 0) + element(row, (at - 1) % x.cols, at) / x.cols
  end
  return means
end

-- The rows brought to a mean square of 1, and what each was divided by.
local function normalize(attrs, x)
  local mean = row_means(x, function(_, _, at)
    return attrs.center and x[at] or 0
  end)
  local spread = row_means(x, function(row, _, at)
    return (x[at] - mean[row]) ^ 2
  end)
  for row, variance in pairs(spread) do
    spread[row] = math.sqrt(variance + attrs.epsilon)
  end
  local unit = build(x.shape, x.dtype, function(row, _, at)
    return (x[at] - mean[row]) / spread[row]
  end)
  return unit, spread
end

function ops.norm(attrs, x, weight, bias)
  local unit = normalize(attrs, x)
  return build(x.shape, attrs.dtype, function(_, col, at)
    return unit[at] * (weight and weight[col + 1] or 1) + get(bias, 0, col)
  end)
end

function ops.norm_back(attrs, dy, x, weight, addend)
  local unit, spread = normalize(attrs, x)
  local function dunit(_, col, at)
    return dy[at] * (weight and weight[col + 1] or 1)
  end
  local mean = row_means(x, dunit)
  local along = row_means(x, function(row, col, at)
    return dunit(row, col, at) * unit[at]
  end)
  return build(x.shape, attrs.dtype, function(row, col, at)
    local across = dunit(row, col, at) - (attrs.center and mean[row] or 0) - unit[at] * along[row]
    return across / spread[row] + get(addend, row, col)
  end)
end

function ops.rope_table(attrs, positions, frequencies)
  local half = #frequencies
  return build({ #positions, 2 * half }, "f32", function(row, col)
    local angle = numbers.round(positions[row + 1] * frequencies[col % half + 1], "f32")
    return attrs.scale * (col < half and math.cos or math.sin)(angle)
  end)
end

function ops.rope(attrs, x, angles)
  local half = angles.cols // 2
  return build(x.shape, attrs.dtype, function(row, col, at)
    local i = col % (x.cols // attrs.heads)
    if i >= 2 * half then
      return x[at]
    end
    local pair, is_first, apart = i % half, i < half, half
    if attrs.interleaved then
      pair, is_first, apart = i // 2, i % 2 == 0, 1
    end
    local cos, sin = get(angles, row, pair), get(angles, row, half + pair)
    local turned = is_first and -x[at + apart] or x[at - apart]
    return x[at] * cos + turned * (attrs.inverse and -sin or sin)
  end)
end

local function product(rows, cols, depth, dtype, element)
  return build({ rows, cols }, dtype, element, rows * cols * depth > FULL_PRODUCT and SAMPLE or 1)
end

-- The first row of a group, and how many it has.
local function group_rows(attrs, starts, group, rows)
  local first = starts and starts[attrs.offset + group + 1] or 0
  return first, (starts and starts[attrs.offset + group + 2] or rows) - first
end

local function group_of(attrs, starts, row)
  for group = 0, (attrs.groups or 1) - 1 do
    local first, count = group_rows(attrs, starts, group, row + 1)
    if row >= first and row < first + count then
      return group
    end
  end
end

-- What LLM.int8 multiplies in place of x: its outlier columns, and the values of the others' codes.
local function through_codes(x, threshold)
  local round, is_outlier, scales = numbers.round, {}, {}
  threshold = round(threshold, "f16")
  for at = 0, #x - 1 do
    local row, size = at // x.cols, math.abs(round(x[at + 1], "f16"))
    is_outlier[at % x.cols] = is_outlier[at % x.cols] or size >= threshold
    scales[row] = math.max(scales[row] or 0, size < threshold and size or 0)
  end
  return build(x.shape, x.dtype, function(row, col, at)
    if is_outlier[col] then
      return x[at]
    end
    local multiplier = round(round(1 / scales[row], "f32") * 127, "f32")
    local code = round(round(x[at], "f16") * multiplier, "f32") + 1.5 * 2 ^ 52 - 1.5 * 2 ^ 52
    return scales[row] > 0 and code * scales[row] * 127 * 6.200124e-05 or 0
  end)
end

function ops.linear(attrs, x, w, keys, u, v, bias, addend, starts)
  x = attrs.threshold and through_codes(x, attrs.threshold) or x
  x = keys and ops.dropout(attrs, x, keys) or x
  local outputs = w.rows // (attrs.groups or 1)
  return product(x.rows, outputs, w.cols, attrs.dtype, function(row, col)
    local group = group_of(attrs, starts, row)
    if not group then
      return get(addend, row, col)
    end
    local own = group * outputs + col
    local rest = (u and dot_rows(u, row, v, own) or 0) + get(bias, 0, own) + get(addend, row, col)
    return attrs.scale * dot_rows(x, row, w, own) + rest
  end)
end

function ops.linear_dx(attrs, dy, w, keys, addend, starts)
  return product(dy.rows, w.cols, dy.cols, attrs.dtype, function(row, col)
    local group = group_of(attrs, starts, row)
    local top = group and group * dy.cols * w.cols
    local sum = top and dot(dy, row * dy.cols + 1, 1, w, top + col + 1, w.cols, dy.cols) or 0
    return attrs.scale * sum * kept(attrs, keys, row, col) + get(addend, row, col)
  end)
end

function ops.linear_dw(attrs, dy, x, keys, addend, starts)
  x = keys and ops.dropout(attrs, x, keys) or x
  return product(dy.cols * (attrs.groups or 1), x.cols, x.rows, attrs.dtype, function(row, col)
    local first, count = group_rows(attrs, starts, row // dy.cols, x.rows)
    local dy_at, x_at = first * dy.cols + row % dy.cols + 1, first * x.cols + col + 1
    local sum = dot(dy, dy_at, dy.cols, x, x_at, x.cols, count)
    return attrs.scale * sum + get(addend, row, col)
  end)
end

-- Turns scores into probabilities in place, and returns their log-sum-exp.
local function softmax(scores)
  local top, sum = -math.huge, 0
  for _, score in ipairs(scores) do
    top = score > top and score or top
  end
  for _, score in ipairs(scores) do
    sum = sum + math.exp(score - top)
  end
  local lse = top + math.log(sum)
  for i, score in ipairs(scores) do
    scores[i] = math.exp(score - lse)
  end
  return lse
end

local function accumulate(y, y_at, factor, x, x_at, count)
  for n = 0, count - 1 do
    y[y_at + n] = y[y_at + n] + factor * x[x_at + n]
  end
end

-- The keys that a query sees: for each its number in the span, where its head starts, its column of
-- the bias and the cap's slope; and their scores.
local function seen_keys(attrs, q, k, extras, query, head, span, place)
  local bias, hidden = extras[1], extras[2]
  local d, seen, scores = q.cols // attrs.heads, {}, {}
  for j = 0, span.keys - 1 do
    local is_hidden = attrs.causal and j > place
      or attrs.window and math.abs(j - place) >= attrs.window
      or hidden and hidden[span.first_key + j + 1] ~= 0
    if not is_hidden then
      local at = (span.first_key + j) * k.cols + head // (attrs.heads // attrs.kv_heads) * d + 1
      local key, score = { j = j, at = at, slope = 1 }, attrs.scale * dot(q, query, 1, k, at, 1, d)
      if attrs.softcap then
        local bent = 1 - 2 / (1 + math.exp(2 * score / attrs.softcap))
        score, key.slope = attrs.softcap * bent, 1 - bent * bent
      end
      if bias then
        local most = bias.cols // 2
        key.column = head * bias.cols + most + math.max(-most, math.min(j - place, most)) + 1
        score = score + bias[key.column]
      end
      seen[#seen + 1], scores[#seen + 1] = key, score
    end
  end
  return seen, scores
end

-- Calls `visit` for each query and head. `extras` are the bias, the hidden keys and the places.
local function each_query(attrs, q, k, spans, extras, visit)
  local d, places = q.cols // attrs.heads, extras[3]
  for n = 0, spans.rows - 1 do
    local first, queries, first_key, count = table.unpack(spans, 4 * n + 1, 4 * n + 4)
    local span = { first_key = first_key, keys = count }
    for i = 0, queries - 1 do
      local place = places and places[first + i + 1] or i + count - queries
      for head = 0, attrs.heads - 1 do
        local query = (first + i) * q.cols + head * d + 1
        local seen, p = seen_keys(attrs, q, k, extras, query, head, span, place)
        visit(first + i, head, query, seen, p, #p > 0 and softmax(p) or -1e30, d)
      end
    end
  end
end

function ops.attention(attrs, q, k, v, spans, keys, ...)
  local o, lse = start_from(nil, q.shape, q.dtype), start_from(nil, { q.rows, attrs.heads }, "f32")
  each_query(attrs, q, k, spans, { ... }, function(row, head, query, seen, p, total, d)
    lse[row * attrs.heads + head + 1] = total
    for n, key in ipairs(seen) do
      accumulate(o, query, p[n] * kept(attrs, keys, row, key.j, head), v, key.at, d)
    end
  end)
  return o, lse
end

-- The mean of dp under p is do . o, taken from the given o, with the rounding that it carries.
local function attention_gradients(attrs, dout, q, k, v, o, _, spans, keys, ...)
  local bias, _, _, dlse = ...
  local dq = start_from(nil, q.shape, q.dtype)
  local dk, dv = start_from(nil, k.shape, k.dtype), start_from(nil, v.shape, v.dtype)
  local dbias = bias and start_from(nil, { q.rows, #bias }, "f32")
  each_query(attrs, q, k, spans, { ... }, function(row, head, query, seen, p, _, d)
    local mean = dot(dout, query, 1, o, query, 1, d) - get(dlse, row, head)
    for n, key in ipairs(seen) do
      local factor = kept(attrs, keys, row, key.j, head)
      local dscore = p[n] * (factor * dot(dout, query, 1, v, key.at, 1, d) - mean)
      accumulate(dv, key.at, p[n] * factor, dout, query, d)
      accumulate(dq, query, attrs.scale * key.slope * dscore, k, key.at, d)
      accumulate(dk, key.at, attrs.scale * key.slope * dscore, q, query, d)
      if bias then
        dbias[row * #bias + key.column] = dbias[row * #bias + key.column] + dscore
      end
    end
  end)
  return dq, dk, dv, dbias
end

function ops.attention_back(...)
  local dq, dk, dv = attention_gradients(...)
  return dq, dk, dv
end

function ops.attention_bias_back(...)
  return (select(4, attention_gradients(...)))
end

-- The log-probability of a row's target, and its gradient with respect to the row's logits.
local function pick(logits, target)
  local chosen = logits[target + 1]
  local lse = softmax(logits)
  for i, p in ipairs(logits) do
    logits[i] = chosen and (i == target + 1 and 1 or 0) - p or 0
  end
  return chosen and chosen - lse or 0, logits
end

local function row_of(x, row)
  return table.move(x, row * x.cols + 1, (row + 1) * x.cols, 1, {})
end

function ops.token_logprobs(attrs, h, w, bias, targets)
  local slope = start_from(nil, h.shape, attrs.dtype)
  local logprob = build({ h.rows }, "f32", function(_, row)
    local logits, bends, cap = {}, {}, attrs.softcap
    for token = 0, w.rows - 1 do
      local logit = dot_rows(h, row, w, token) + get(bias, 0, token)
      bends[token + 1] = cap and 1 - 2 / (1 + math.exp(2 * logit / cap))
      logits[token + 1] = cap and cap * bends[token + 1] or logit
    end
    local value, dlogits = pick(logits, targets[row + 1])
    for token, bent in ipairs(bends) do
      dlogits[token] = dlogits[token] * (1 - bent * bent)
    end
    for col = 1, attrs.slope and h.cols or 0 do
      slope[row * h.cols + col] = dot(dlogits, 1, 1, w, col, w.cols, w.rows)
    end
    return value
  end)
  return logprob, attrs.slope and slope or nil
end

function ops.pick_logits(attrs, logits, targets)
  return build({ logits.rows, 2 }, "f32", function(row, col)
    local values = row_of(logits, row)
    return col == 1 and softmax(values) or values[targets[row + 1] - (attrs.offset or 0) + 1] or 0
  end)
end

function ops.pick_logits_back(attrs, dy, logits, targets)
  local dlogits = start_from(nil, logits.shape, attrs.dtype)
  for row = 0, logits.rows - 1 do
    local shares, target = row_of(logits, row), targets[row + 1] - (attrs.offset or 0)
    softmax(shares)
    for i, share in ipairs(shares) do
      local chosen = i == target + 1 and dy[2 * row + 1] or 0
      dlogits[row * logits.cols + i] = chosen + share * dy[2 * row + 2]
    end
  end
  return dlogits
end

function ops.row_squares(_, w)
  return build({ w.rows }, "f32", function(_, row)
    return dot(w, row * w.cols + 1, 1, w, row * w.cols + 1, 1, w.cols)
  end)
end

function ops.sum_squares(_, x, addend)
  return numbers.matrix({ dot(x, 1, 1, x, 1, 1, #x) + get(addend, 0, 0) }, { 1 }, "f32")
end

function ops.adamw(attrs, hyper)
  local scale, beta1, beta2, decay, step_size, correction, epsilon = table.unpack(hyper)
  local weight, gradient, mean, variance = table.unpack(attrs.into)
  for i = 1, #weight do
    local g = gradient[i] * scale
    gradient[i] = 0
    mean[i] = mean[i] + (g - mean[i]) * beta1
    variance[i] = variance[i] + (g * g - variance[i]) * beta2
    local divisor = math.sqrt(variance[i]) / correction + epsilon
    weight[i] = weight[i] * decay - step_size * mean[i] / divisor
  end
  return weight, gradient, mean, variance
end

require "support.grid_definitions"(ops, build, get)

return ops
