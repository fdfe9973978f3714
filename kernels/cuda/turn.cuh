/* RoPE on the two halves of a head, as its own kernel and the norms' apply it. */
#ifndef NPP_CUDA_TURN_CUH
#define NPP_CUDA_TURN_CUH

#include "steps.cuh"

namespace npp {

/* Each step is rounded, so that all kernels get the same bits. */
NPP_DEVICE float turned(float own, float other, float cosine, float sine) {
    return __fadd_rn(__fmul_rn(own, cosine), __fmul_rn(other, sine));
}

/* For matrices with a row for each head. */
struct Turn {
    Matrix table;
    int64_t pairs, heads;
    float direction;

    static Turn of(const NppLaunch &rope) {
        return {Matrix::of(rope.in[1]), rope.in[1].cols / 2, rope.attrs.heads,
                rope.attrs.inverse ? -1.0F : 1.0F};
    }

    /* The values at a column, given a function that reads those at any. */
    template <int W, typename Read>
    NPP_DEVICE Values<W> apply(int64_t row, int64_t col, Read read_at) const {
        Values<W> own = read_at(col);
        if (col >= 2 * pairs)
            return own;
        bool is_first = col < pairs;
        int64_t token = row / heads, pair = is_first ? col : col - pairs;
        Values<W> other = read_at(is_first ? col + pairs : pair);
        Values<W> cosines = decode_as<NPP_F32>(fetch<W>(table, token, pair));
        Values<W> sines = decode_as<NPP_F32>(fetch<W>(table, token, pair + pairs));
        float sign = is_first ? -direction : direction;
#pragma unroll
        for (int i = 0; i < W; i++)
            own.at[i] = turned(own.at[i], other.at[i], cosines.at[i], sines.at[i] * sign);
        return own;
    }
};

/* reduce.cu: two ops in one kernel, as fused.cu finds them. The call is the first one's. */
void norm_then_rope(Call &call, const NppLaunch &rope);
void rope_then_norm_back(Call &call, const NppLaunch &norm_back);
void norm_back_then_cast(Call &call, const NppLaunch &cast);

} // namespace npp

#endif
