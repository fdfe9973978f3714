/* The gradient of attention's bias, which only a model's own relative positions have, and only when
 * they are trained. A warp takes one query of one head past its keys, without tiles. */
#include "attention.cuh"

namespace npp {
namespace {

struct BiasGradient : Kernel {
    Matrix upstream, q, k, v, o;
    const float *lse, *dlse;
    const NppSpan *spans;
    NppScoring scoring;
    Dropout dropout;
    int span_count, heads, group, size;
    float *sums;

    NPP_DEVICE float dot(const Matrix &a, int64_t a_row, int a_head, const Matrix &b, int64_t b_row,
                         int b_head) const {
        float sum = 0;
        for (int col = threadIdx.x % 32; col < size; col += 32)
            sum += read<1>(a, a_row, a_head * size + col).at[0] *
                   read<1>(b, b_row, b_head * size + col).at[0];
        for (int distance = 16; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        return sum;
    }

    /* The last span that starts at or before the token. */
    NPP_DEVICE NppSpan span_of(int token) const {
        int low = 0;
        for (int high = span_count; high - low > 1;) {
            int middle = (low + high) / 2;
            (spans[middle].first_query <= token ? low : high) = middle;
        }
        return spans[low];
    }

    NPP_DEVICE void run() const {
        int64_t index = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / 32;
        if (index >= q.rows * heads)
            return;
        int token = (int)(index / heads), head = (int)(index % heads);
        NppSpan span = span_of(token);
        int query = token - span.first_query, place = npp_place(&scoring, span, query);
        float *own = sums + index * (2 * scoring.distance + 1);
        float delta = dot(upstream, token, head, o, token, head) - (dlse ? dlse[index] : 0);
        uint32_t stream = dropout.active ? dropout.stream(token, head) : 0;
        int end = lesser(span.keys, query + npp_last_seen(&scoring, span) + 1);
        for (int key = greater(0, query + npp_first_seen(&scoring, span)); key < end; key++) {
            if (!npp_sees(&scoring, span, place, key))
                continue;
            float product = dot(q, token, head, k, span.first_key + key, head / group), unused;
            float slope = dot(upstream, token, head, v, span.first_key + key, head / group);
            float weight =
                expf(npp_score(&scoring, product, head, place, key, &unused) - lse[index]);
            if (threadIdx.x % 32 == 0)
                own[npp_bias_column(&scoring, place, key)] +=
                    weight * (dropout.apply(slope, stream, key) - delta);
        }
    }
};

} // namespace

void op_attention_bias_back(Call &call) {
    const NppAttrs &attrs = call.op.attrs;
    Matrix q = call.in(1), sums = call.out(0);
    combine(call, sums.flat(), {});
    call.launch(BiasGradient{{},
                             call.in(0),
                             q,
                             call.in(2),
                             call.in(3),
                             call.in(4),
                             (const float *)call.in(5).data,
                             (const float *)call.in(11).data,
                             (const NppSpan *)call.in(6).data,
                             npp_scoring(&attrs, &call.op.in[8]),
                             Dropout::of(attrs, call.op.in[7]),
                             (int)call.in(6).rows,
                             attrs.heads,
                             attrs.heads / attrs.kv_heads,
                             (int)(q.cols / attrs.heads),
                             (float *)sums.data},
                pieces(q.rows * attrs.heads * 32, Kernel::THREADS));
}

} // namespace npp
