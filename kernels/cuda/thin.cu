/* An adapter's products. Their cost is one pass over the wide matrix, so each kernel makes just
 * that pass, applies dropout on the way, and rounds the f32 adapter as it loads it.
 *
 * Operands go from global memory straight into mma's registers. A product does not care how its
 * rows, columns and terms are numbered, so they are numbered to give each lane neighbouring values.
 * Lane 4 * g + t is as in primitives.cuh. */
#include "steps.cuh"

namespace npp {
namespace {

constexpr int MAX_RANK = 32; /* beyond it, cuBLASLt with separate passes is quicker */
constexpr int RANKS = 16;    /* in one mma */

template <NppDtype TYPE> struct Thin : Kernel {
    static NPP_SHARED_CODE constexpr bool runs_on(int architecture) {
        return TYPE == NPP_F16 || architecture >= 80;
    }
};

/* A kernel whose warps each sum a part of the terms, 64 at a time, for the same 512 results. Where
 * that would leave multiprocessors idle, the terms are also split among blocks. */
template <NppDtype TYPE> struct SplitSum : Thin<TYPE> {
    static constexpr int THREADS = 512, WARPS = THREADS / 32, TERMS = 64;
    Matrix y, addend;
    float scale;
    int splits; /* each has a matrix like y, and they follow one another */

    NPP_DEVICE int first_rank() const {
        return blockIdx.y / splits * RANKS;
    }

    NPP_DEVICE int first_term() const {
        return (blockIdx.y % splits * WARPS + threadIdx.x / 32) * TERMS;
    }

    NPP_DEVICE int term_stride() const {
        return splits * WARPS * TERMS;
    }

    /* Thread 32 * (4 * i + j) + lane gets the total of sums[i][j] in that lane of every warp. */
    static NPP_DEVICE float total(const float (&sums)[4][4]) {
        float *parts = (float *)shared_memory();
#pragma unroll
        for (int i = 0; i < 16; i++)
            parts[threadIdx.x / 32 * THREADS + i * 32 + threadIdx.x % 32] = sums[i / 4][i % 4];
        __syncthreads();
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            sum += parts[warp * THREADS + threadIdx.x];
        return sum;
    }

    NPP_DEVICE void finish(int64_t row, int64_t col, const float (&sums)[4][4]) const {
        float value = total(sums) * scale;
        if (row >= y.rows || col >= y.cols)
            return;
        if (addend.present)
            value += read<1>(addend, row, col).at[0];
        write<1>(y, blockIdx.y % splits * y.rows + row, col, {value});
    }
};

template <typename K>
void launch_split_sum(Call &call, K kernel, int64_t blocks, int rank, int64_t terms) {
    constexpr int MOST_BLOCKS = 256; /* so that a plan holds for any GPU of an architecture */
    int groups = pieces(rank, RANKS);
    int multiprocessors = lesser(call.context.multiprocessors, MOST_BLOCKS);
    int64_t rounds = pieces(terms, K::WARPS * K::TERMS);
    char *room = call.scratch(sizeof(float) * MOST_BLOCKS * K::THREADS);
    if (rounds >= 4 && blocks > 0)
        kernel.splits =
            (int)greater<int64_t>(1, lesser(rounds, multiprocessors / (blocks * groups)));
    Matrix y = kernel.y, addend = kernel.addend;
    if (kernel.splits > 1) {
        kernel.y = {room, y.rows, y.cols, y.cols, NPP_F32, true};
        kernel.addend = {};
    }
    call.launch(kernel, blocks, groups * kernel.splits, sizeof(float) * K::WARPS * K::THREADS);
    if (kernel.splits > 1)
        sum_rows(call, y.flat(), kernel.y.reshaped(kernel.splits, y.rows * y.cols), addend.flat());
}

template <typename Vector> NPP_DEVICE Vector load_if(bool valid, const void *base, int64_t bytes) {
    return valid ? *(const Vector *)((const char *)base + bytes) : Vector{};
}

/* A block makes 32 tokens by 16 ranks. A lane loads 8 columns of tokens g, g + 8, g + 16 and g +
 * 24, and of ranks 2g and 2g + 1. */
template <NppDtype TYPE, bool RANK_MAJOR> struct Shrink : SplitSum<TYPE> {
    static constexpr int TOKENS = 32;
    using SplitSum<TYPE>::y;
    const char *x;
    const float *m;
    Dropout dropout;
    int width;

    NPP_DEVICE void load_adapter(float (&values)[2][8], int rank, int col) const {
        bool valid = rank < y.cols && col < width;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if constexpr (!RANK_MAJOR) {
                auto pair = load_if<float2>(valid, m, ((col + i) * (int)y.cols + rank) * 4);
                values[0][i] = pair.x, values[1][i] = pair.y;
            } else if (i < 4) {
                auto four =
                    load_if<float4>(valid, m, ((rank + i / 2) * width + col + i % 2 * 4) * 4);
                float *to = &values[i / 2][i % 2 * 4];
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        }
    }

    NPP_DEVICE void run() const {
        int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        int64_t top = (int64_t)blockIdx.x * TOKENS + g;
        uint32_t streams[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (dropout.active && top + 8 * i < y.rows)
                streams[i] = dropout.stream(top + 8 * i);

        float sums[4][4] = {}; /* [2 * half of the tokens + parity of the rank] */
#pragma unroll 1
        for (int start = this->first_term(); start < width; start += this->term_stride()) {
            uint4 tokens[2][4];
            float adapter[2][2][8];
#pragma unroll
            for (int part = 0; part < 2; part++) {
                int col = start + 32 * part + 8 * t;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    tokens[part][i] = load_if<uint4>(top + 8 * i < y.rows && col < width, x,
                                                     ((top + 8 * i) * width + col) * 2);
                load_adapter(adapter[part], this->first_rank() + 2 * g, col);
            }
            if (dropout.active) {
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    uint4 &words = tokens[i / 4][i % 4];
                    uint32_t stream = streams[i % 4], pair = start / 2 + i / 4 * 16 + 4 * t;
                    words.x &= dropout.mask(stream, pair),
                        words.y &= dropout.mask(stream, pair + 1);
                    words.z &= dropout.mask(stream, pair + 2);
                    words.w &= dropout.mask(stream, pair + 3);
                }
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const uint4 &upper = tokens[i / 4][i & 2], &lower = tokens[i / 4][(i & 2) + 1];
                const float *b = adapter[i / 4][i % 2];
                mma<TYPE>(sums[i % 4], {upper.x, lower.x, upper.y, lower.y}, pack<TYPE>(b[0], b[1]),
                          pack<TYPE>(b[2], b[3]));
                mma<TYPE>(sums[i % 4], {upper.z, lower.z, upper.w, lower.w}, pack<TYPE>(b[4], b[5]),
                          pack<TYPE>(b[6], b[7]));
            }
        }
        int i = warp / 4, j = warp % 4;
        this->finish(top + i / 2 * 16 + j / 2 * 8, this->first_rank() + 4 * t + j % 2 * 2 + i % 2,
                     sums);
    }
};

/* A warp makes 32 columns for TOKENS tokens. A lane holds ranks 4t to 4t + 3 of the adapter's
 * columns 4g to 4g + 3, and so ends with columns 8t to 8t + 7 of tokens g and g + 8. */
template <NppDtype TYPE> struct Expand : Thin<TYPE> {
    static constexpr int TOKENS = 64, COLUMNS = Kernel::THREADS, GROUPS = MAX_RANK / RANKS;
    static constexpr int RESIDENT_BLOCKS = 2;
    Matrix y, bias, addend;
    const char *u;
    const float *m;
    Dropout dropout;
    int rank;
    float scale;
    bool rank_major;

    NPP_DEVICE void load_adapter(uint2 (&b)[4], int first_rank, int col) const {
        float4 v[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int index =
                rank_major ? (first_rank + i) * (int)y.cols + col : (col + i) * rank + first_rank;
            v[i] = load_if<float4>(first_rank < rank && col < y.cols, m, index * 4);
        }
        auto round = [](float p, float q, float r, float s) {
            return uint2{pack<TYPE>(p, q), pack<TYPE>(r, s)};
        };
        if (rank_major) {
            b[0] = round(v[0].x, v[1].x, v[2].x, v[3].x);
            b[1] = round(v[0].y, v[1].y, v[2].y, v[3].y);
            b[2] = round(v[0].z, v[1].z, v[2].z, v[3].z);
            b[3] = round(v[0].w, v[1].w, v[2].w, v[3].w);
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                b[i] = round(v[i].x, v[i].y, v[i].z, v[i].w);
        }
    }

    NPP_DEVICE void run() const {
        int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        int across = pieces((int)y.cols, COLUMNS);
        int left = blockIdx.x % across * COLUMNS + threadIdx.x / 32 * 32, col = left + 8 * t;
        int64_t first = (int64_t)(blockIdx.x / across) * TOKENS;
        if (left >= y.cols)
            return;
        uint2 b[GROUPS][4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            if (group == 0 || group * RANKS < rank)
                load_adapter(b[group], group * RANKS + 4 * t, left + 4 * g);

#pragma unroll 1
        for (int64_t top = first; top < lesser(first + TOKENS, y.rows); top += 32) {
            Fetched<8> old[4] = {};
            uint2 a[GROUPS][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int64_t row = top + 8 * i + g;
                if (row < y.rows && col < y.cols)
                    old[i] = fetch_optional<8>(addend, row, col);
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    a[group][i] = load_if<uint2>(row < y.rows && group * RANKS + 4 * t < rank, u,
                                                 (row * rank + group * RANKS + 4 * t) * 2);
            }
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                float sums[4][4] = {};
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    const uint2 &upper = a[group][i], &lower = a[group][i + 1];
                    if (group == 0 || group * RANKS < rank) {
#pragma unroll
                        for (int j = 0; j < 4; j++)
                            mma<TYPE>(sums[j], {upper.x, lower.x, upper.y, lower.y}, b[group][j].x,
                                      b[group][j].y);
                    }
                }
                finish(top + 8 * i + g, col, sums, 0, old[i]);
                finish(top + 8 * i + g + 8, col, sums, 2, old[i + 1]);
            }
        }
    }

    NPP_DEVICE void finish(int64_t row, int col, const float (&sums)[4][4], int half,
                           const Fetched<8> &old) const {
        if (row >= y.rows || col >= y.cols)
            return;
        Values<8> values;
#pragma unroll
        for (int i = 0; i < 8; i++)
            values.at[i] = sums[i % 4][half + i / 4] * scale;
        if (dropout.active)
            dropout.apply(values, row, col);
        if (bias.present)
            add(values, read<8>(bias, 0, col));
        if (addend.present)
            add(values, decode(addend, old));
        write(y, row, col, values);
    }
};

/* A block makes 16 ranks by 32 columns, over all the tokens. A lane loads columns 4g to 4g + 3, and
 * ranks 2g and 2g + 1, of every fourth token from t on. */
template <NppDtype TYPE> struct Correlate : SplitSum<TYPE> {
    static constexpr int COLUMNS = 32, LOADS = SplitSum<TYPE>::TERMS / 4;
    const char *u, *x;
    Dropout dropout;
    int64_t tokens;
    int rank, width;
    bool transposed;

    /* The first values of two pairs, or their second values. */
    static NPP_DEVICE uint32_t zip(uint32_t p, uint32_t q, int which) {
        return __byte_perm(p, q, which ? 0x7632 : 0x5410);
    }

    NPP_DEVICE void run() const {
        int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        int left = blockIdx.x * COLUMNS, own_rank = this->first_rank() + 2 * g;
        /* Past an edge of x, the last values are read again: their results are not stored, or they
         * meet zeros of u. */
        int col = lesser(left + 4 * g, width - 4);
        float sums[4][4] = {}; /* [column % 4] */
#pragma unroll 1
        for (int64_t top = this->first_term(); top < tokens; top += this->term_stride()) {
            uint32_t last = (uint32_t)lesser<int64_t>(tokens - top, 4 * LOADS) - 1;
            const char *wide_rows = x + (top * width + col) * 2;
            const char *thin_rows = u + (top * rank + lesser(own_rank, rank - 2)) * 2;
            uint2 wide[LOADS];
            uint32_t thin[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                uint64_t row = lesser<uint32_t>(4 * i + t, last);
                wide[i] = *(const uint2 *)(wide_rows + row * (uint32_t)(2 * width));
                thin[i] =
                    load_if<uint32_t>(4U * i + t <= last, thin_rows, row * (uint32_t)(2 * rank));
            }
            if (dropout.active)
                drop(wide, top, col);
#pragma unroll
            for (int i = 0; i < LOADS; i += 4) {
                uint32_t a[4] = {zip(thin[i], thin[i + 1], 0), zip(thin[i], thin[i + 1], 1),
                                 zip(thin[i + 2], thin[i + 3], 0),
                                 zip(thin[i + 2], thin[i + 3], 1)};
                const uint2 *w = wide + i;
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    mma<TYPE>(sums[j], a, zip(w[0].x, w[1].x, j), zip(w[2].x, w[3].x, j));
                    mma<TYPE>(sums[j + 2], a, zip(w[0].y, w[1].y, j), zip(w[2].y, w[3].y, j));
                }
            }
        }
        int result_rank = own_rank + warp % 4 / 2,
            result_col = left + 8 * t + warp % 2 * 4 + warp / 4;
        this->finish(transposed ? result_col : result_rank, transposed ? result_rank : result_col,
                     sums);
    }

    /* Each lane makes the stream of one token in 32, and the others borrow it. */
    NPP_DEVICE void drop(uint2 (&wide)[LOADS], int64_t top, int col) const {
        int lane = threadIdx.x % 32;
        uint32_t made = 0;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (i % 8 == 0)
                made = dropout.stream(lesser(top + 4 * i + lane, tokens - 1));
            uint32_t stream = __shfl_sync(ALL_LANES, made, i % 8 * 4 + lane % 4);
            wide[i].x &= dropout.mask(stream, col / 2);
            wide[i].y &= dropout.mask(stream, col / 2 + 1);
        }
    }
};

template <NppDtype VALUE> struct Typed { static constexpr NppDtype TYPE = VALUE; };

template <typename Issue> void with_compute_type(const Call &call, Issue issue) {
    if (call.op.attrs.compute == NPP_BF16)
        issue(Typed<NPP_BF16>{});
    else
        issue(Typed<NPP_F16>{});
}

} // namespace

bool suits_thin_product(Factor adapter) {
    constexpr int64_t MAX_WIDTH = 1 << 22; /* keeps offsets into the adapter within an int */
    int64_t rank = adapter.rows(), width = adapter.cols();
    return adapter.matrix.dtype == NPP_F32 && rank > 0 && rank <= MAX_RANK && rank % 4 == 0 &&
           width % 8 == 0 && width <= MAX_WIDTH;
}

void shrink(Call &call, Matrix y, float scale, Matrix x, Dropout dropout, Factor m, Matrix addend) {
    Scope scope{call};
    x = staged(call, x, call.op.attrs.compute);
    auto *adapter = (const float *)m.matrix.data;
    auto issue = [&](auto prototype) {
        using K = decltype(prototype);
        K kernel{{{}, y, addend, scale * dropout.gain, 1}, x.data, adapter, dropout, (int)x.cols};
        launch_split_sum(call, kernel, pieces(y.rows, K::TOKENS), (int)y.cols, x.cols);
    };
    with_compute_type(call, [&](auto typed) {
        if (m.transposed)
            issue(Shrink<decltype(typed)::TYPE, true>{});
        else
            issue(Shrink<decltype(typed)::TYPE, false>{});
    });
}

void expand(Call &call, Matrix y, float scale, Matrix u, Factor m, Dropout dropout, Matrix bias,
            Matrix addend) {
    Scope scope{call};
    u = staged(call, u, call.op.attrs.compute);
    auto *adapter = (const float *)m.matrix.data;
    with_compute_type(call, [&](auto typed) {
        using K = Expand<decltype(typed)::TYPE>;
        call.launch(
            K{{}, y, bias, addend, u.data, adapter, dropout, (int)u.cols, scale, !m.transposed},
            pieces(y.rows, K::TOKENS) * pieces(y.cols, K::COLUMNS));
    });
}

void correlate(Call &call, Factor y, float scale, Matrix u, Matrix x, Dropout dropout,
               Matrix addend) {
    Scope scope{call};
    u = staged(call, u, call.op.attrs.compute);
    x = staged(call, x, call.op.attrs.compute);
    int rank = (int)u.cols, width = (int)x.cols;
    with_compute_type(call, [&](auto typed) {
        using K = Correlate<decltype(typed)::TYPE>;
        SplitSum<decltype(typed)::TYPE> sum{{}, y.matrix, addend, scale * dropout.gain, 1};
        K kernel{sum, u.data, x.data, dropout, x.rows, rank, width, y.transposed};
        launch_split_sum(call, kernel, pieces(width, K::COLUMNS), rank, x.rows);
    });
}

} // namespace npp
