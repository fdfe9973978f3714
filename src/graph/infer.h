/* Private to the rules: the function that checks each op and gives its results' types, and the
 * words that those share. kernels/ops.h says what the ops compute. */
#ifndef NPP_INFER_H
#define NPP_INFER_H

#include "graph/rules.h"

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            return npp_fail(error, __VA_ARGS__);                                                   \
        }                                                                                          \
    } while (0)

typedef bool NppInfer(NppCall *call, NppError *error);

/* In infer_rows.c. */
NppInfer npp_infer_fill, npp_infer_cast, npp_infer_quantize, npp_infer_transpose, npp_infer_reshape,
    npp_infer_unary, npp_infer_unary_back, npp_infer_binary, npp_infer_sum, npp_infer_argmax,
    npp_infer_rank, npp_infer_dispatch, npp_infer_columns, npp_infer_gather, npp_infer_scatter,
    npp_infer_dropout, npp_infer_noise, npp_infer_norm, npp_infer_row_squares,
    npp_infer_sum_squares, npp_infer_adamw;
/* In infer_grids.c. */
NppInfer npp_infer_unfold, npp_infer_pool, npp_infer_group_norm;
/* In infer_products.c. */
NppInfer npp_infer_rope_table, npp_infer_rope, npp_infer_linear, npp_infer_linear_dx,
    npp_infer_linear_dw, npp_infer_attention, npp_infer_attention_back, npp_infer_token_logprobs,
    npp_infer_pick_logits;

static inline NppDim fixed(int64_t size) {
    return (NppDim){size, 0};
}

static inline NppType vector(NppDtype dtype, NppDim length) {
    return (NppType){dtype, 1, {length}};
}

static inline NppType matrix(NppDtype dtype, NppDim rows, NppDim cols) {
    return (NppType){dtype, 2, {rows, cols}};
}

/* An absent operand has every shape. */
static inline bool is_like(const NppType *operand, NppType shape) {
    return !operand || npp_type_same_shape(operand, &shape);
}

static inline NppType with_cols(const NppType *type, NppDim cols) {
    NppType result = *type;
    result.rank = type->rank ? type->rank : 1;
    result.dims[result.rank - 1] = cols;
    return result;
}

/* The shape of one value for each row. */
static inline NppType per_row(const NppType *type, NppDtype dtype) {
    NppType result = *type;
    result.dtype = dtype;
    result.rank = type->rank ? type->rank - 1 : 0;
    return result;
}

static inline bool give_exactly(NppCall *call, NppType type) {
    call->out[call->out_count++] = type;
    return true;
}

/* The one float result of most ops: of the type asked for, or else of the first operand's. */
static inline bool give(NppCall *call, NppType shape, NppError *error) {
    shape.dtype = call->dtype                              ? *call->dtype
                  : npp_dtype_is_float(call->in[0]->dtype) ? call->in[0]->dtype
                                                           : NPP_F32;
    REQUIRE(npp_dtype_is_float(shape.dtype), "the result must have a float type");
    return give_exactly(call, shape);
}

static inline bool check_keys(const NppCall *call, const NppType *keys, const NppType *x,
                              NppError *error) {
    REQUIRE((keys != NULL) == (call->attrs.dropout > 0), "dropout and its keys go together");
    REQUIRE(is_like(keys, per_row(x, NPP_I32)), "dropout needs one key for each row");
    return true;
}

static inline bool is_spans(const NppType *spans) {
    return spans->rank >= 2 && npp_dim_equal(npp_type_cols(spans), fixed(4));
}

static inline bool is_fixed_matrix(const NppType *w) {
    return w->rank == 2 && !w->dims[0].extent && !w->dims[1].extent && w->dims[0].size &&
           w->dims[1].size;
}

#endif
