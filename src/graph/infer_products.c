/* The shapes and types of products, attention and the head. */
#include "graph/infer.h"
#include "quant.h"

#define MAX_HEAD_SIZE 256

bool npp_infer_rope_table(NppCall *call, NppError *error) {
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

bool npp_infer_rope(NppCall *call, NppError *error) {
    const NppType *x = call->in[0];
    NppDim angles = npp_type_cols(call->in[1]);
    REQUIRE(x->rank == 2 && head_size(x, call->attrs.heads), "%d heads do not divide it",
            call->attrs.heads);
    REQUIRE(is_like(call->in[1], matrix(NPP_F32, x->dims[0], fixed(angles.size))) &&
                angles.size % 2 == 0 && angles.size <= head_size(x, call->attrs.heads),
            "the table needs a row for each token, no wider than a head");
    return give(call, *x, error);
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

bool npp_infer_linear(NppCall *call, NppError *error) {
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
    REQUIRE(call->attrs.threshold == 0 ||
                (w->dtype == NPP_INT8 && w->dims[1].size <= NPP_INT8_MOST_DEPTH && !call->in[2] &&
                 !call->in[7]),
            "a threshold needs one int8 weight of up to %d columns, and no dropout",
            NPP_INT8_MOST_DEPTH);
    NppDim outputs;
    return check_weight(call, call->in[7], &outputs, error) &&
           check_keys(call, call->in[2], x, error) && give(call, with_cols(x, outputs), error);
}

bool npp_infer_linear_dx(NppCall *call, NppError *error) {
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

bool npp_infer_linear_dw(NppCall *call, NppError *error) {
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

/* `qkv` points at q, k and v; `rest` are the operands from the spans on. */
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

bool npp_infer_attention(NppCall *call, NppError *error) {
    const NppType *q = call->in[0];
    return check_attention(call, call->in, call->in + 3, error) && give_exactly(call, *q) &&
           give_exactly(call, per_query(q, call->attrs.heads));
}

bool npp_infer_attention_back(NppCall *call, NppError *error) {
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

bool npp_infer_token_logprobs(NppCall *call, NppError *error) {
    const NppType *h = call->in[0];
    const NppType *w = call->in[1];
    REQUIRE(h->rank == 2 && is_fixed_matrix(w) && npp_dim_equal(h->dims[1], w->dims[1]),
            "the head must be [vocabulary, in], and the input [tokens, in]");
    REQUIRE(is_like(call->in[2], vector(NPP_F32, w->dims[0])), "the bias must be [vocabulary]");
    REQUIRE(is_like(call->in[3], per_row(h, NPP_I32)), "it needs one target for each token");
    return give_exactly(call, per_row(h, NPP_F32)) && (!call->slope || give(call, *h, error));
}

bool npp_infer_pick_logits(NppCall *call, NppError *error) {
    bool back = call->op == NPP_OP_PICK_LOGITS_BACK;
    const NppType *logits = call->in[back];
    NppType pairs = matrix(NPP_F32, logits->dims[0], fixed(2));
    REQUIRE(logits->rank == 2 && logits->dims[1].size > 0 && call->attrs.offset >= 0 &&
                is_like(call->in[back + 1], per_row(logits, NPP_I32)) &&
                (!back || is_like(call->in[0], pairs)),
            "it takes a matrix and one target for each row");
    return give_exactly(call, back ? *logits : pairs);
}
