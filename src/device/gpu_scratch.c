/* Each function gives the most bytes that its namesake in kernels/cuda holds at once. */
#include "device/gpu_scratch.h"

#include "quant.h"

typedef struct {
    NppDtype compute;
    size_t library; /* cuBLASLt's own */
} Gpu;

static size_t greater(size_t a, size_t b) {
    return a > b ? a : b;
}

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t pieces(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static NppView matrix(NppDtype dtype, int64_t rows, int64_t cols) {
    return (NppView){.dtype = dtype, .present = true, .rows = rows, .cols = cols};
}

static size_t temporary(NppDtype dtype, int64_t rows, int64_t cols) {
    return npp_align(npp_matrix_bytes(dtype, rows, cols));
}

static size_t staged(Gpu gpu, NppView x) {
    return x.dtype == gpu.compute ? 0 : temporary(gpu.compute, x.rows, x.cols);
}

/* Replaces x by its copy after dropout. */
static size_t dropped(Gpu gpu, NppView *x, bool dropout) {
    x->dtype = dropout ? gpu.compute : x->dtype;
    return dropout ? temporary(gpu.compute, x->rows, x->cols) : 0;
}

static size_t product(Gpu gpu, NppView y, NppView a, NppView b) {
    if (npp_view_count(&y) == 0 || npp_view_count(&a) == 0) {
        return 0;
    }
    bool direct = y.dtype == gpu.compute || y.dtype == NPP_F32;
    return (direct ? 0 : temporary(NPP_F32, y.rows, y.cols)) + staged(gpu, a) + staged(gpu, b) +
           gpu.library;
}

enum { SPLIT_SUM_BYTES = 4 * sizeof(float) * 256 * 512 };

typedef struct {
    Gpu gpu;
    const NppView *in;
    NppView out;
    bool dropout, allows_thin, is_int8;
} Linear;

/* Whether m, which is [rank, width] or, if `transposed`, [width, rank], suits the thin products. */
static bool is_thin(const Linear *op, NppView m, bool transposed) {
    int64_t rank = transposed ? m.cols : m.rows, width = transposed ? m.rows : m.cols;
    return op->allows_thin && op->gpu.compute != NPP_F32 && m.dtype == NPP_F32 && rank > 0 &&
           rank <= 32 && rank % 4 == 0 && width % 8 == 0 && width <= 1 << 22;
}

static size_t int8_product(Gpu gpu, NppView y, NppView x) {
    enum { CHUNK_TOKENS = 2048 };
    if (npp_view_count(&y) == 0 || x.cols == 0) {
        return 0;
    }
    int64_t depth = pieces(x.cols, 16) * 16, outputs = pieces(y.cols, 8) * 8;
    int64_t rows = lesser(x.rows, CHUNK_TOKENS);
    size_t padded = depth != x.cols || outputs != y.cols ? temporary(NPP_U8, outputs, depth) : 0;
    return temporary(NPP_F32, 1, depth) + temporary(NPP_I32, 1, 1 + x.cols) + padded +
           temporary(NPP_U8, x.cols, outputs) + temporary(NPP_U8, rows, depth) +
           temporary(NPP_I32, rows, outputs) + temporary(NPP_F32, rows, 1) + gpu.library;
}

static size_t forward(const Linear *op) {
    NppView x = op->in[0], w = op->in[1], u = op->in[3], v = op->in[4];
    size_t adapter = !u.present             ? 0
                     : is_thin(op, v, true) ? staged(op->gpu, u)
                                            : product(op->gpu, op->out, u, v);
    if (op->is_int8) {
        return greater(adapter, int8_product(op->gpu, op->out, x));
    }
    if (is_thin(op, w, false)) {
        return greater(adapter, staged(op->gpu, x) + SPLIT_SUM_BYTES);
    }
    size_t copy = dropped(op->gpu, &x, op->dropout);
    bool from_codes = x.rows <= 8 && npp_dtype_is_quantized(w.dtype) && x.cols % 8 == 0;
    return greater(adapter, copy + (from_codes ? 0 : product(op->gpu, op->out, x, w)));
}

static size_t input_gradient(const Linear *op) {
    NppView dy = op->in[0], w = op->in[1], whole = matrix(NPP_F32, op->out.rows, op->out.cols);
    if (is_thin(op, w, false)) {
        return staged(op->gpu, dy);
    }
    if (op->dropout) {
        return temporary(NPP_F32, whole.rows, whole.cols) + product(op->gpu, whole, dy, w);
    }
    return is_thin(op, w, true) ? staged(op->gpu, dy) + SPLIT_SUM_BYTES
                                : product(op->gpu, op->out, dy, w);
}

static size_t weight_gradient(const Linear *op) {
    NppView dy = op->in[0], x = op->in[1];
    bool thin = is_thin(op, op->out, false);
    size_t copy = dropped(op->gpu, &x, op->dropout && !thin);
    return copy + (thin || is_thin(op, op->out, true)
                       ? staged(op->gpu, dy) + staged(op->gpu, x) + SPLIT_SUM_BYTES
                       : product(op->gpu, op->out, dy, x));
}

static size_t linear(Gpu gpu, const NppLaunch *launch, size_t (*way)(const Linear *)) {
    Linear thin = {
        gpu, launch->in, launch->out[0], launch->in[2].present, true, launch->attrs.threshold > 0};
    Linear general = thin;
    general.allows_thin = false;
    return greater(way(&thin), thin.dropout ? 0 : way(&general));
}

/* Room for `queries` matrices like q and `keys` like k, if their heads must be padded. */
static size_t padded_heads(const NppLaunch *launch, NppView q, NppView k, int queries, int keys) {
    int64_t size = q.cols / launch->attrs.heads, padded = pieces(size, 8) * 8;
    return padded == size
               ? 0
               : (size_t)queries * temporary(q.dtype, npp_view_count(&q) / size, padded) +
                     (size_t)keys * temporary(k.dtype, npp_view_count(&k) / size, padded);
}

static size_t token_logprobs(Gpu gpu, const NppLaunch *launch) {
    enum { CHUNK_WORDS = 8192, CHUNK_TOKENS = 4096 };
    NppView h = launch->in[0], w = launch->in[1];
    h.rows = lesser(h.rows, CHUNK_TOKENS);
    w.rows = lesser(w.rows, CHUNK_WORDS);
    int64_t room = pieces(w.rows, 8) * 8;
    size_t bytes = staged(gpu, h) + temporary(NPP_F32, h.rows, 3) +
                   temporary(NPP_F32, h.rows, room) + staged(gpu, w) + (h.rows ? gpu.library : 0);
    return bytes + (launch->out[1].present
                        ? temporary(gpu.compute, h.rows, room) + temporary(NPP_F32, h.rows, h.cols)
                        : 0);
}

static size_t sum_everything(NppView x) {
    enum { PART = 8192 };
    int64_t count = npp_view_count(&x);
    return count > PART ? temporary(NPP_F32, 1, pieces(count, PART)) : 0;
}

static size_t sum(NppView y, NppView x) {
    enum { PARTS = 64 };
    if (y.cols == 1) {
        return y.rows == 1 && x.rows != 1 ? sum_everything(x) : 0;
    }
    return y.rows == 1 && x.rows > PARTS ? temporary(NPP_F32, PARTS, x.cols) : 0;
}

static size_t quantize(NppView y) {
    size_t blocks = npp_quant_layout(y.dtype, y.rows, y.cols).scale_count;
    return npp_dtype_is_nested(y.dtype) ? npp_align(blocks * sizeof(float)) : 0;
}

size_t npp_gpu_scratch(int architecture, const NppLaunch *launch) {
    Gpu gpu = {launch->attrs.compute, (size_t)(architecture >= 90 ? 32 : 4) << 20};
    const NppView *in = launch->in;
    switch (launch->op) {
    case NPP_OP_QUANTIZE:
        return quantize(launch->out[0]);
    case NPP_OP_SUM:
        return sum(launch->out[0], in[0]);
    case NPP_OP_SUM_SQUARES:
        return sum_everything(in[0]);
    case NPP_OP_SCATTER_ADD:
        return temporary(NPP_I32, in[0].rows, 2) + temporary(NPP_I32, in[0].rows, 1) +
               temporary(NPP_I32, launch->out[0].rows, 1);
    case NPP_OP_LINEAR:
        return in[7].present ? 0 : linear(gpu, launch, forward);
    case NPP_OP_LINEAR_DX:
        return in[4].present ? 0 : linear(gpu, launch, input_gradient);
    case NPP_OP_LINEAR_DW:
        return in[4].present ? 0 : linear(gpu, launch, weight_gradient);
    case NPP_OP_ATTENTION:
        return padded_heads(launch, in[0], in[1], 2, 2);
    case NPP_OP_ATTENTION_BACK:
        return padded_heads(launch, in[1], in[2], 4, 4) +
               temporary(NPP_F32, in[1].rows * launch->attrs.heads, 4);
    case NPP_OP_TOKEN_LOGPROBS:
        return token_logprobs(gpu, launch);
    default:
        return 0;
    }
}
