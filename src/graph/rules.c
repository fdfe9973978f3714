/* The shape and type rule of every op. kernels/ops.h says what the ops compute. */
#include "graph/rules.h"

#include "windows.h"

#include <string.h>

#define MAX_HEAD_SIZE 256
#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            return npp_fail(error, __VA_ARGS__);                                                   \
        }                                                                                          \
    } while (0)

const char *const npp_function_names[] = {
    "identity", "relu",     "gelu",   "gelu_tanh", "silu",    "sigmoid",    "log_sigmoid",
    "tanh",     "exp",      "log",    "sqrt",      "abs",     "reciprocal", "add",
    "subtract", "multiply", "divide", "maximum",   "minimum", "less",       NULL};

static NppDim fixed(int64_t size) {
    return (NppDim){size, 0};
}

static NppType vector(NppDtype dtype, NppDim length) {
    return (NppType){dtype, 1, {length}};
}

static NppType matrix(NppDtype dtype, NppDim rows, NppDim cols) {
    return (NppType){dtype, 2, {rows, cols}};
}

/* An absent operand has every shape. */
static bool is_like(const NppType *operand, NppType shape) {
    return !operand || npp_type_same_shape(operand, &shape);
}

static NppType with_cols(const NppType *type, NppDim cols) {
    NppType result = *type;
    result.rank = type->rank ? type->rank : 1;
    result.dims[result.rank - 1] = cols;
    return result;
}

/* The shape of one value for each row. */
static NppType per_row(const NppType *type, NppDtype dtype) {
    NppType result = *type;
    result.dtype = dtype;
    result.rank = type->rank ? type->rank - 1 : 0;
    return result;
}

static bool has_one_row(const NppType *type) {
    bool one = true;
    for (int i = 0; i + 1 < type->rank; i++) {
        one = one && npp_dim_is_one(type->dims[i]);
    }
    return one;
}

/* Whether repeating its one row, or its one column, or both turns `part` into `whole`. */
static bool repeats_to(const NppType *part, const NppType *whole) {
    NppDim cols = npp_type_cols(part);
    return (npp_dim_is_one(cols) || npp_dim_equal(cols, npp_type_cols(whole))) &&
           (has_one_row(part) || is_like(part, with_cols(whole, cols)));
}

static bool give_exactly(NppCall *call, NppType type) {
    call->out[call->out_count++] = type;
    return true;
}

/* The one float result of most ops: of the type asked for, or else of the first operand's. */
static bool give(NppCall *call, NppType shape, NppError *error) {
    shape.dtype = call->dtype                              ? *call->dtype
                  : npp_dtype_is_float(call->in[0]->dtype) ? call->in[0]->dtype
                                                           : NPP_F32;
    REQUIRE(npp_dtype_is_float(shape.dtype), "the result must have a float type");
    return give_exactly(call, shape);
}

static bool check_keys(const NppCall *call, const NppType *keys, const NppType *x,
                       NppError *error) {
    REQUIRE((keys != NULL) == (call->attrs.dropout > 0), "dropout and its keys go together");
    REQUIRE(is_like(keys, per_row(x, NPP_I32)), "dropout needs one key for each row");
    return true;
}

static bool fill(NppCall *call, NppError *error) {
    REQUIRE(call->shape, "it needs a shape");
    NppType type = *call->shape;
    type.dtype = call->dtype ? *call->dtype : NPP_F32;
    REQUIRE(npp_dtype_is_float(type.dtype) || type.dtype == NPP_I32, "it makes floats or i32");
    return give_exactly(call, type);
}

static bool cast(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    const NppType *shape = call->shape ? call->shape : x;
    REQUIRE(npp_dtype_is_quantized(x->dtype) ? is_like(x, *shape) : repeats_to(x, shape),
            "it cannot be repeated to fill that shape");
    return give(call, *shape, error);
}

static bool quantize(NppCall *call, NppError *error) {
    REQUIRE(call->dtype && npp_dtype_is_quantized(*call->dtype), "it needs a quantized type");
    NppType type = *call->in[0];
    type.dtype = *call->dtype;
    return give_exactly(call, type);
}

static bool transpose(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    REQUIRE(x->rank == 2, "it takes a matrix");
    return give_exactly(call, matrix(x->dtype, x->dims[1], x->dims[0]));
}

static bool reshape(NppCall *call, NppError *error) {
    REQUIRE(call->shape && npp_type_check(call->shape, error) &&
                npp_type_same_count(call->in[0], call->shape),
            "the new shape must hold as many elements");
    NppType type = *call->shape;
    type.dtype = call->in[0]->dtype;
    return give_exactly(call, type);
}

static bool unary(NppCall *call, NppError *error) {
    REQUIRE(call->attrs.function < NPP_ADD, "the function must be one of one argument");
    REQUIRE(is_like(call->in[1], *call->in[0]), "the shapes must be equal");
    return give(call, *call->in[0], error);
}

static bool unary_back(NppCall *call, NppError *error) {
    const NppType *gate = call->in[2];
    return unary(call, error) &&
           (is_like(gate, *call->in[0]) || npp_fail(error, "the shapes must be equal")) &&
           (!gate || give_exactly(call, *gate));
}

static bool binary(NppCall *call, NppError *error) {
    const NppType *a = call->in[0];
    const NppType *b = call->in[1];
    REQUIRE(call->attrs.function >= NPP_ADD, "the function must be one of two arguments");
    const NppType *rows = has_one_row(a) && (!has_one_row(b) || b->rank > a->rank) ? b : a;
    NppDim cols = npp_type_cols(npp_dim_is_one(npp_type_cols(a)) ? b : a);
    NppType shape = rows->rank ? with_cols(rows, cols) : *rows;
    REQUIRE(repeats_to(a, &shape) && repeats_to(b, &shape),
            "the shapes must be equal, or one must be a single row, column or number");
    return give(call, shape, error);
}

static bool sum(NppCall *call, NppError *error) {
    NppType shape = call->shape ? *call->shape : (NppType){0};
    REQUIRE(repeats_to(&shape, call->in[0]), "it sums over the rows, the columns or both");
    return give(call, shape, error);
}

static bool argmax(NppCall *call, NppError *error) {
    NppDim cols = npp_type_cols(call->in[0]);
    REQUIRE(cols.size > 0 && !cols.extent, "it needs a fixed number of columns, at least one");
    REQUIRE(is_like(call->in[1], with_cols(call->in[0], fixed(2))), "keys must be [rows, 2]");
    return give_exactly(call, per_row(call->in[0], NPP_I32));
}

static bool is_spans(const NppType *spans) {
    return spans->rank >= 2 && npp_dim_equal(npp_type_cols(spans), fixed(4));
}

static bool rank(NppCall *call, NppError *error) {
    REQUIRE(!call->in[1] || is_spans(call->in[1]), "spans must be [rows, 4]");
    return give_exactly(call, *call->in[0]);
}

static bool dispatch(NppCall *call, NppError *error) {
    const NppType *chosen = call->in[0];
    const NppType *keys = call->in[1];
    REQUIRE(call->shape && chosen->rank == 2 && !chosen->dims[1].extent,
            "it takes a matrix with a fixed number of columns, and the list's shape");
    REQUIRE(is_like(keys, per_row(chosen, NPP_I32)), "it takes one key for each row");
    REQUIRE(chosen->dims[0].size * chosen->dims[1].size <= INT32_MAX, "it has too many elements");
    NppType list = *call->shape;
    list.dtype = NPP_I32;
    give_exactly(call, list);
    give_exactly(call, list);
    give_exactly(call, vector(NPP_I32, fixed(chosen->dims[1].size + 1)));
    return !keys || give_exactly(call, list);
}

static bool columns(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    REQUIRE(call->shape && is_like(call->shape, with_cols(x, npp_type_cols(call->shape))),
            "it needs a shape with the same rows");
    NppDim part = npp_type_cols(call->op == NPP_OP_COLUMNS ? call->shape : x);
    NppDim whole = npp_type_cols(call->op == NPP_OP_COLUMNS ? x : call->shape);
    REQUIRE(!part.extent && !whole.extent && call->attrs.offset >= 0 && part.size > 0 &&
                part.size <= whole.size - call->attrs.offset,
            "the columns are out of range");
    return give(call, *call->shape, error);
}

static bool gather(NppCall *call, NppError *error) {
    const NppType *table = call->in[0];
    const NppType *index = call->in[1];
    REQUIRE(table->rank >= 2 && index->rank >= 1 && index->rank < NPP_MAX_RANK,
            "it takes a matrix and a vector of indices");
    REQUIRE(is_like(call->in[3], call->attrs.inverse ? per_row(table, NPP_I32) : *index),
            "`back` needs an item for each index, or as an inverse for each row of the table");
    REQUIRE(!call->attrs.inverse || call->in[3], "it needs the inverse");
    NppType shape = *index;
    shape.dims[shape.rank++] = npp_type_cols(table);
    return give(call, shape, error);
}

static bool scatter(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    const NppType *y = call->op == NPP_OP_SCATTER ? call->into[0] : call->shape;
    REQUIRE(x->rank >= 2 && is_like(call->in[1], per_row(x, NPP_I32)),
            "it takes a matrix and an index for each row");
    REQUIRE(y && y->rank >= 2 && npp_dim_equal(npp_type_cols(y), npp_type_cols(x)),
            "the result must be a matrix with as many columns");
    return give(call, *y, error);
}

static bool dropout(NppCall *call, NppError *error) {
    return check_keys(call, call->in[1], call->in[0], error) && give(call, *call->in[0], error);
}

static bool noise(NppCall *call, NppError *error) {
    REQUIRE(call->shape && is_like(call->in[0], per_row(call->shape, NPP_I32)),
            "it needs a shape, and one key for each row");
    NppType type = *call->shape;
    type.dtype = NPP_F32;
    return give_exactly(call, type);
}

static bool norm(NppCall *call, NppError *error) {
    NppType row = vector(NPP_F32, npp_type_cols(call->in[0]));
    REQUIRE(row.dims[0].size > 0 && !row.dims[0].extent, "it needs a fixed number of columns");
    if (call->op == NPP_OP_NORM_BACK) {
        REQUIRE(is_like(call->in[1], *call->in[0]), "the shapes must be equal");
    } else {
        REQUIRE(is_like(call->in[1], row), "the weight needs one value for each column");
    }
    REQUIRE(is_like(call->in[2], row), "weight and bias need one value for each column");
    return give(call, *call->in[0], error);
}

static bool is_points(const NppType *x) {
    return x && x->rank == 2 && x->dims[0].size <= INT32_MAX && x->dims[1].size > 0 &&
           !x->dims[1].extent;
}

static bool check_grids(const NppType *x, const NppType *grids, NppError *error) {
    REQUIRE(is_points(x), "it takes a matrix with a fixed number of channels");
    REQUIRE(grids->rank == 2 && npp_dim_equal(grids->dims[1], fixed(NPP_GRID_FIELDS)) &&
                (grids->dims[0].size > 0 || x->dims[0].size == 0),
            "grids must be [rows, %d]", NPP_GRID_FIELDS);
    return true;
}

static bool unfold(NppCall *call, NppError *error) {
    const NppType *x = call->op == NPP_OP_FOLD ? call->shape : call->in[0];
    const NppType *y = call->op == NPP_OP_FOLD ? call->in[0] : call->shape;
    int64_t taps = (int64_t)call->attrs.kernel[0] * call->attrs.kernel[1];
    REQUIRE(is_points(x) && is_points(y) && y->dims[1].size <= INT32_MAX &&
                y->dims[1].size % taps == 0 && y->dims[1].size / taps == x->dims[1].size,
            "it needs a shape, and a window needs a column for each channel of each tap");
    NppType result = *call->shape;
    result.dtype = call->in[0]->dtype;
    return check_grids(call->shape, call->in[1], error) && give_exactly(call, result);
}

static bool pool(NppCall *call, NppError *error) {
    bool back = call->op == NPP_OP_POOL_BACK;
    const NppType *x = call->in[back];
    const NppType *y = back ? call->in[0] : call->shape;
    const NppType *result = back ? x : y;
    REQUIRE(call->attrs.function == NPP_ADD || call->attrs.function == NPP_MAXIMUM,
            "the function must be add or maximum");
    REQUIRE(is_points(x) && is_points(y) && npp_dim_equal(x->dims[1], y->dims[1]) &&
                !call->attrs.planar,
            "it needs a shape, and a window needs a column for each channel");
    return check_grids(result, call->in[back + 1], error) && give(call, *result, error);
}

static bool group_norm(NppCall *call, NppError *error) {
    bool back = call->op == NPP_OP_GROUP_NORM_BACK;
    const NppType *const *in = call->in + back;
    if (!check_grids(in[0], in[1], error)) {
        return false;
    }
    NppType row = vector(NPP_F32, in[0]->dims[1]);
    REQUIRE(call->attrs.groups > 0 && row.dims[0].size % call->attrs.groups == 0,
            "%d groups do not divide the channels", call->attrs.groups);
    REQUIRE(is_like(call->in[0], *in[0]), "the shapes must be equal");
    REQUIRE(is_like(in[2], row) && (back || is_like(in[3], row)),
            "weight and bias need one value for each channel");
    return give(call, *in[0], error);
}

static bool rope_table(NppCall *call, NppError *error) {
    const NppType *positions = call->in[0];
    const NppType *frequencies = call->in[1];
    REQUIRE(positions->rank == 1 && frequencies->rank == 1 && !frequencies->dims[0].extent,
            "it takes two vectors");
    NppDim cols = fixed(2 * frequencies->dims[0].size);
    return give_exactly(call, matrix(NPP_F32, positions->dims[0], cols));
}

/* The columns of each of `heads` heads; 0 if they do not divide the matrix. */
static int64_t head_size(const NppType *x, int heads) {
    NppDim cols = npp_type_cols(x);
    bool divides = x->rank >= 2 && !cols.extent && heads > 0 && cols.size % heads == 0;
    return divides ? cols.size / heads : 0;
}

/* The f32 type that has `count` numbers for each query. */
static NppType per_query(const NppType *q, int64_t count) {
    NppType type = with_cols(q, fixed(count));
    type.dtype = NPP_F32;
    return type;
}

static bool rope(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    NppDim angles = npp_type_cols(call->in[1]);
    REQUIRE(x->rank == 2 && head_size(x, call->attrs.heads), "%d heads do not divide it",
            call->attrs.heads);
    REQUIRE(is_like(call->in[1], matrix(NPP_F32, x->dims[0], fixed(angles.size))) &&
                angles.size % 2 == 0 && angles.size <= head_size(x, call->attrs.heads),
            "the table needs a row for each token, no wider than a head");
    return give(call, *x, error);
}

static bool is_fixed_matrix(const NppType *w) {
    return w->rank == 2 && !w->dims[0].extent && !w->dims[1].extent && w->dims[0].size &&
           w->dims[1].size;
}

/* Sets `groups` to how many matrices the weight holds. */
static bool check_groups(const NppCall *call, const NppType *starts, int64_t *groups,
                         NppError *error) {
    *groups = starts ? call->attrs.groups : 1;
    REQUIRE(!starts || (starts->rank == 1 && !starts->dims[0].extent && *groups > 0 &&
                        call->attrs.offset + *groups < starts->dims[0].size),
            "it needs a start for each of its groups, and one more");
    return true;
}

/* Sets `rows` to those of each matrix that w holds. */
static bool check_weight(const NppCall *call, const NppType *starts, NppDim *rows,
                         NppError *error) {
    const NppType *w = call->in[1];
    int64_t groups = 1;
    if (!check_groups(call, starts, &groups, error)) {
        return false;
    }
    *rows = fixed(w->dims[0].size / groups);
    bool has_blocks = npp_dtype_is_quantized(w->dtype) && w->dtype != NPP_INT8;
    REQUIRE(groups == 1 || (w->dims[0].size % groups == 0 &&
                            (!has_blocks || rows->size * w->dims[1].size % NPP_QUANT_BLOCK == 0)),
            "the weight does not divide into %d matrices", call->attrs.groups);
    return true;
}

static bool linear(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    const NppType *w = call->in[1];
    const NppType *u = call->in[3];
    const NppType *v = call->in[4];
    REQUIRE(is_fixed_matrix(w) && npp_dim_equal(npp_type_cols(x), w->dims[1]),
            "the weight must be [out, in], and the input must have `in` columns");
    REQUIRE((!u && !v) || (u && v && is_fixed_matrix(v) && npp_dim_equal(v->dims[0], w->dims[0]) &&
                           is_like(u, with_cols(x, v->dims[1]))),
            "the low-rank factors must be [tokens, r] and [out, r]");
    REQUIRE(is_like(call->in[5], vector(NPP_F32, w->dims[0])), "the bias must be [out]");
    NppDim outputs;
    return check_weight(call, call->in[7], &outputs, error) &&
           check_keys(call, call->in[2], x, error) && give(call, with_cols(x, outputs), error);
}

static bool linear_dx(NppCall *call, NppError *error) {
    const NppType *dy = call->in[0];
    const NppType *w = call->in[1];
    NppDim outputs = {0};
    if (is_fixed_matrix(w) && !check_weight(call, call->in[4], &outputs, error)) {
        return false;
    }
    REQUIRE(is_fixed_matrix(w) && npp_dim_equal(npp_type_cols(dy), outputs),
            "the left side needs a column for each row of the right");
    return check_keys(call, call->in[2], dy, error) && give(call, with_cols(dy, w->dims[1]), error);
}

static bool linear_dw(NppCall *call, NppError *error) {
    const NppType *dy = call->in[0];
    const NppType *x = call->in[1];
    NppType shape = matrix(NPP_F32, npp_type_cols(dy), npp_type_cols(x));
    REQUIRE(is_like(x, with_cols(dy, shape.dims[1])) && is_fixed_matrix(&shape),
            "both sides need the same rows");
    int64_t groups = 1;
    if (!check_groups(call, call->in[4], &groups, error)) {
        return false;
    }
    REQUIRE(shape.dims[0].size <= INT64_MAX / groups, "it has too many groups");
    shape.dims[0].size *= groups;
    return check_keys(call, call->in[2], x, error) && give(call, shape, error);
}

/* `qkv` points at q, k and v. */
/* `rest` are the operands from the spans on. */
static bool check_attention(const NppCall *call, const NppType *const *qkv,
                            const NppType *const *rest, NppError *error) {
    const NppAttrs *attrs = &call->attrs;
    const NppType *spans = rest[0], *bias = rest[2];
    int64_t size = head_size(qkv[0], attrs->heads);
    REQUIRE(size && size == head_size(qkv[1], attrs->kv_heads) && is_like(qkv[2], *qkv[1]) &&
                attrs->heads % attrs->kv_heads == 0,
            "q, k and v do not divide into %d query and %d key heads of one size", attrs->heads,
            attrs->kv_heads);
    REQUIRE(size <= MAX_HEAD_SIZE, "a head can have at most %d columns", MAX_HEAD_SIZE);
    for (int i = 0; i < 3; i++) {
        REQUIRE(qkv[i]->dtype == attrs->compute, "q, k and v must have the compute type");
    }
    REQUIRE(is_spans(spans), "spans must be [rows, 4]");
    REQUIRE(!bias || (is_fixed_matrix(bias) && bias->dims[0].size == attrs->heads &&
                      bias->dims[1].size % 2),
            "the bias must have an odd number of columns for each head");
    REQUIRE(is_like(rest[3], per_row(qkv[1], NPP_I32)) &&
                is_like(rest[4], per_row(qkv[0], NPP_I32)),
            "it takes one 'hidden' for each key, and one place for each query");
    return check_keys(call, rest[1], qkv[0], error);
}

static bool attention(NppCall *call, NppError *error) {
    const NppType *q = call->in[0];
    return check_attention(call, call->in, call->in + 3, error) && give_exactly(call, *q) &&
           give_exactly(call, per_query(q, call->attrs.heads));
}

static bool attention_back(NppCall *call, NppError *error) {
    const NppType *const *in = call->in;
    if (!check_attention(call, in + 1, in + 6, error)) {
        return false;
    }
    REQUIRE(is_like(in[0], *in[1]) && is_like(in[4], *in[1]) && in[0]->dtype == in[1]->dtype &&
                in[4]->dtype == in[1]->dtype &&
                is_like(in[5], per_query(in[1], call->attrs.heads)) && is_like(in[11], *in[5]),
            "the gradients, the output and lse must be as attention gave them");
    if (call->op == NPP_OP_ATTENTION_BIAS_BACK) {
        return give_exactly(call, per_query(in[1], in[8]->dims[0].size * in[8]->dims[1].size));
    }
    return give_exactly(call, *in[1]) && give_exactly(call, *in[2]) && give_exactly(call, *in[3]);
}

static bool token_logprobs(NppCall *call, NppError *error) {
    const NppType *h = call->in[0];
    const NppType *w = call->in[1];
    REQUIRE(h->rank == 2 && is_fixed_matrix(w) && npp_dim_equal(h->dims[1], w->dims[1]),
            "the head must be [vocabulary, in], and the input [tokens, in]");
    REQUIRE(is_like(call->in[2], vector(NPP_F32, w->dims[0])), "the bias must be [vocabulary]");
    REQUIRE(is_like(call->in[3], per_row(h, NPP_I32)), "it needs one target for each token");
    return give_exactly(call, per_row(h, NPP_F32)) && (!call->slope || give(call, *h, error));
}

static bool pick_logits(NppCall *call, NppError *error) {
    bool back = call->op == NPP_OP_PICK_LOGITS_BACK;
    const NppType *logits = call->in[back];
    NppType pairs = matrix(NPP_F32, logits->dims[0], fixed(2));
    REQUIRE(logits->rank == 2 && logits->dims[1].size > 0 && call->attrs.offset >= 0 &&
                is_like(call->in[back + 1], per_row(logits, NPP_I32)) &&
                (!back || is_like(call->in[0], pairs)),
            "it takes a matrix and one target for each row");
    return give_exactly(call, back ? *logits : pairs);
}

static bool row_squares(NppCall *call, NppError *error) {
    REQUIRE(is_fixed_matrix(call->in[0]), "it takes a matrix of a fixed size");
    return give_exactly(call, per_row(call->in[0], NPP_F32));
}

static bool sum_squares(NppCall *call, NppError *error) {
    (void)error;
    return give_exactly(call, vector(NPP_F32, fixed(1)));
}

static bool adamw(NppCall *call, NppError *error) {
    REQUIRE(is_like(call->in[0], vector(NPP_F32, fixed(NPP_ADAMW_COUNT))), "it takes %d settings",
            NPP_ADAMW_COUNT);
    for (int i = 0; i < 4; i++) {
        const NppType *state = call->into[i];
        REQUIRE(state && state->dtype == NPP_F32 && is_like(state, *call->into[0]),
                "it updates four f32 tensors of one shape");
        give_exactly(call, *state);
    }
    return true;
}

const NppRule npp_rules[NPP_RULE_COUNT] = {
    [NPP_OP_FILL] = {"fill", "", fill},
    [NPP_OP_CAST] = {"cast", "a", cast},
    [NPP_OP_QUANTIZE] = {"quantize", "f", quantize},
    [NPP_OP_TRANSPOSE] = {"transpose", "n", transpose},
    [NPP_OP_UNARY] = {"unary", "f* f?", unary},
    [NPP_OP_UNARY_BACK] = {"unary_back", "f* f f?", unary_back},
    [NPP_OP_BINARY] = {"binary", "f* f", binary},
    [NPP_OP_SUM] = {"sum", "f f?+*", sum},
    [NPP_OP_ARGMAX] = {"argmax", "f i?", argmax},
    [NPP_OP_RANK] = {"rank", "F i?", rank},
    [NPP_OP_DISPATCH] = {"dispatch", "F i?", dispatch},
    [NPP_OP_COLUMNS] = {"columns", "f", columns},
    [NPP_OP_COLUMNS_BACK] = {"columns_back", "f f?+*", columns},
    [NPP_OP_GATHER] = {"gather", "f i f?+* i?", gather},
    [NPP_OP_SCATTER_ADD] = {"scatter_add", "f i f?+*", scatter},
    [NPP_OP_SCATTER] = {"scatter", "f i", scatter},
    [NPP_OP_DROPOUT] = {"dropout", "f i f?+*", dropout},
    [NPP_OP_NOISE] = {"noise", "i", noise},
    [NPP_OP_NORM] = {"norm", "f f? f?", norm},
    [NPP_OP_NORM_BACK] = {"norm_back", "f f f? f?+*", norm},
    [NPP_OP_UNFOLD] = {"unfold", "f i", unfold},
    [NPP_OP_FOLD] = {"fold", "f i", unfold},
    [NPP_OP_POOL] = {"pool", "f i", pool},
    [NPP_OP_POOL_BACK] = {"pool_back", "f f i", pool},
    [NPP_OP_GROUP_NORM] = {"group_norm", "f i f? f?", group_norm},
    [NPP_OP_GROUP_NORM_BACK] = {"group_norm_back", "f f i f? f?+*", group_norm},
    [NPP_OP_ROPE_TABLE] = {"rope_table", "i F", rope_table},
    [NPP_OP_ROPE] = {"rope", "f* F", rope},
    [NPP_OP_LINEAR] = {"linear", "f w i? f? f? f? f?+* i?", linear},
    [NPP_OP_LINEAR_DX] = {"linear_dx", "f w i? f?+* i?", linear_dx},
    [NPP_OP_LINEAR_DW] = {"linear_dw", "f f i? f?+* i?", linear_dw},
    [NPP_OP_ATTENTION] = {"attention", "f f f i i? F? i? i?", attention},
    [NPP_OP_ATTENTION_BACK] = {"attention_back", "f f f f f F i i? F? i? i? F?", attention_back},
    [NPP_OP_ATTENTION_BIAS_BACK] = {"attention_bias_back", "f f f f f F i i? F i? i? F?",
                                    attention_back},
    [NPP_OP_TOKEN_LOGPROBS] = {"token_logprobs", "f f f? i", token_logprobs},
    [NPP_OP_PICK_LOGITS] = {"pick_logits", "f i", pick_logits},
    [NPP_OP_PICK_LOGITS_BACK] = {"pick_logits_back", "F f* i", pick_logits},
    [NPP_OP_SUM_SQUARES] = {"sum_squares", "F F?+*", sum_squares},
    [NPP_OP_ROW_SQUARES] = {"row_squares", "w", row_squares},
    [NPP_OP_ADAMW] = {"adamw", "F", adamw},
    [NPP_OP_RESHAPE] = {"reshape", "n", reshape},
};

int npp_rule_marked(NppOp op, char mark) {
    int operand = 0;
    for (const char *letter = npp_rules[op].operands; *letter; letter++) {
        if (*letter == mark) {
            return operand;
        }
        operand += *letter == ' ';
    }
    return -1;
}

static bool has_kind(NppDtype dtype, char kind) {
    const char *kinds = dtype == NPP_F32                ? "Ffnwa"
                        : npp_dtype_is_float(dtype)     ? "fnwa"
                        : npp_dtype_is_quantized(dtype) ? "wa"
                        : dtype == NPP_I32              ? "ina"
                                                        : "";
    return strchr(kinds, kind) != NULL;
}

static bool check_operands(const NppCall *call, NppError *error) {
    const char *word = npp_rules[call->op].operands;
    for (int i = 0; i < NPP_MAX_INPUTS; i++) {
        const NppType *operand = call->in[i];
        REQUIRE(*word || !operand, "it has no operand %d", i + 1);
        REQUIRE(!*word || operand || word[1] == '?', "operand %d is missing", i + 1);
        REQUIRE(!operand || has_kind(operand->dtype, *word), "operand %d cannot be %s", i + 1,
                npp_dtype_names[operand->dtype]);
        word += strcspn(word, " ");
        word += *word == ' ';
    }
    return true;
}

bool npp_rule_apply(NppCall *call, NppError *error) {
    REQUIRE(npp_dtype_is_float(call->attrs.compute), "the compute type must be a float type");
    REQUIRE(call->attrs.dropout >= 0 && call->attrs.dropout < 1, "dropout must be in [0, 1)");
    call->out_count = 0;
    if (!call->dtype && call->into[0]) {
        call->dtype = &call->into[0]->dtype;
    }
    if (!check_operands(call, error) || !npp_rules[call->op].infer(call, error)) {
        return false;
    }
    int addend = npp_rule_marked(call->op, '+');
    REQUIRE(addend < 0 || is_like(call->in[addend], call->out[0]),
            "the addend must have the result's shape");
    for (int i = 0; i < NPP_MAX_OUTPUTS; i++) {
        const NppType *into = call->into[i];
        REQUIRE(!into || (i < call->out_count && call->op != NPP_OP_RESHAPE &&
                          into->dtype == call->out[i].dtype && is_like(into, call->out[i])),
                "result %d does not fit the tensor that it is written to", i + 1);
        if (i < call->out_count && !npp_type_check(&call->out[i], error)) {
            return false;
        }
    }
    return true;
}
