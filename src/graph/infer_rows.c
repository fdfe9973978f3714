/* The shapes and types of the ops that treat each row or element alike, or move them. */
#include "graph/infer.h"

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

bool npp_infer_fill(NppCall *call, NppError *error) {
    REQUIRE(call->shape, "it needs a shape");
    NppType type = *call->shape;
    type.dtype = call->dtype ? *call->dtype : NPP_F32;
    REQUIRE(npp_dtype_is_float(type.dtype) || type.dtype == NPP_I32, "it makes floats or i32");
    return give_exactly(call, type);
}

bool npp_infer_cast(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    const NppType *shape = call->shape ? call->shape : x;
    REQUIRE(npp_dtype_is_quantized(x->dtype) ? is_like(x, *shape) : repeats_to(x, shape),
            "it cannot be repeated to fill that shape");
    return give(call, *shape, error);
}

bool npp_infer_quantize(NppCall *call, NppError *error) {
    REQUIRE(call->dtype && npp_dtype_is_quantized(*call->dtype), "it needs a quantized type");
    NppType type = *call->in[0];
    type.dtype = *call->dtype;
    return give_exactly(call, type);
}

bool npp_infer_transpose(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    REQUIRE(x->rank == 2, "it takes a matrix");
    return give_exactly(call, matrix(x->dtype, x->dims[1], x->dims[0]));
}

bool npp_infer_reshape(NppCall *call, NppError *error) {
    REQUIRE(call->shape && npp_type_check(call->shape, error) &&
                npp_type_same_count(call->in[0], call->shape),
            "the new shape must hold as many elements");
    NppType type = *call->shape;
    type.dtype = call->in[0]->dtype;
    return give_exactly(call, type);
}

bool npp_infer_unary(NppCall *call, NppError *error) {
    REQUIRE(call->attrs.function < NPP_ADD, "the function must be one of one argument");
    REQUIRE(is_like(call->in[1], *call->in[0]), "the shapes must be equal");
    return give(call, *call->in[0], error);
}

bool npp_infer_unary_back(NppCall *call, NppError *error) {
    const NppType *gate = call->in[2];
    return npp_infer_unary(call, error) &&
           (is_like(gate, *call->in[0]) || npp_fail(error, "the shapes must be equal")) &&
           (!gate || give_exactly(call, *gate));
}

bool npp_infer_binary(NppCall *call, NppError *error) {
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

bool npp_infer_sum(NppCall *call, NppError *error) {
    NppType shape = call->shape ? *call->shape : (NppType){0};
    REQUIRE(repeats_to(&shape, call->in[0]), "it sums over the rows, the columns or both");
    return give(call, shape, error);
}

bool npp_infer_argmax(NppCall *call, NppError *error) {
    NppDim cols = npp_type_cols(call->in[0]);
    REQUIRE(cols.size > 0 && !cols.extent, "it needs a fixed number of columns, at least one");
    REQUIRE(is_like(call->in[1], with_cols(call->in[0], fixed(2))), "keys must be [rows, 2]");
    return give_exactly(call, per_row(call->in[0], NPP_I32));
}

bool npp_infer_rank(NppCall *call, NppError *error) {
    REQUIRE(!call->in[1] || is_spans(call->in[1]), "spans must be [rows, 4]");
    return give_exactly(call, *call->in[0]);
}

bool npp_infer_dispatch(NppCall *call, NppError *error) {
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

bool npp_infer_columns(NppCall *call, NppError *error) {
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

bool npp_infer_gather(NppCall *call, NppError *error) {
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

bool npp_infer_scatter(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    const NppType *y = call->op == NPP_OP_SCATTER ? call->into[0] : call->shape;
    REQUIRE(x->rank >= 2 && is_like(call->in[1], per_row(x, NPP_I32)),
            "it takes a matrix and an index for each row");
    REQUIRE(y && y->rank >= 2 && npp_dim_equal(npp_type_cols(y), npp_type_cols(x)),
            "the result must be a matrix with as many columns");
    return give(call, *y, error);
}

bool npp_infer_dropout(NppCall *call, NppError *error) {
    return check_keys(call, call->in[1], call->in[0], error) && give(call, *call->in[0], error);
}

bool npp_infer_noise(NppCall *call, NppError *error) {
    REQUIRE(call->shape && is_like(call->in[0], per_row(call->shape, NPP_I32)),
            "it needs a shape, and one key for each row");
    NppType type = *call->shape;
    type.dtype = NPP_F32;
    return give_exactly(call, type);
}

bool npp_infer_norm(NppCall *call, NppError *error) {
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

bool npp_infer_row_squares(NppCall *call, NppError *error) {
    REQUIRE(is_fixed_matrix(call->in[0]), "it takes a matrix of a fixed size");
    return give_exactly(call, per_row(call->in[0], NPP_F32));
}

bool npp_infer_sum_squares(NppCall *call, NppError *error) {
    (void)error;
    return give_exactly(call, vector(NPP_F32, fixed(1)));
}

bool npp_infer_adamw(NppCall *call, NppError *error) {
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
