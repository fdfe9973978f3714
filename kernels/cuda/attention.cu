/* Attention's forward pass: one sweep over the keys, with a running maximum and sum for each query.
 * Scores are kept in units of log 2. */
#include <float.h>

#include "attention.cuh"

namespace npp {
namespace {

template <typename T> struct Attend : T {
    Problem problem;
    char *o;
    float *lse;

    NPP_DEVICE void run() const {
        QueryTile<T> tile;
        if (!tile.find(problem))
            return;
        char *queries = shared_memory();
        tile.load(problem, queries, problem.q);

        float sums[T::SIZE / 8][4] = {};
        float maxima[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {}; /* totals: of this lane's columns */
        tile.stream_keys(problem, [&](int first_key, const char *keys, const char *values) {
            typename T::Scores scores;
            T::score(scores, queries, keys, tile.crew);
            T::template finish<0>(scores);
            if constexpr (T::SHAPED) {
                tile.shape(problem, scores, first_key,
                           [&](int i, float score, float) { scores[i / 4][i % 4] = score; });
            } else {
#pragma unroll
                for (int i = 0; i < T::STEP / 2; i++)
                    scores[i / 4][i % 4] *= problem.scoring.scale * LOG2_E;
                tile.mask(problem, scores, first_key, -INFINITY);
            }
#pragma unroll
            for (int half = 0; half < 2; half++)
                weigh(scores, sums, half, maxima[half], totals[half]);
            tile.drop(problem, scores, first_key);
            typename T::Weights weights(scores);
            T::accumulate(sums, weights, values);
            T::template finish<0>(sums);
        });

        float factors[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = row_sum(totals[half]);
            factors[half] = total == 0 ? 0 : fast_reciprocal(total);
            if (threadIdx.x % 4 == 0 && T::own_row() + 8 * half < tile.rows())
                lse[(int64_t)tile.token(half) * problem.heads + tile.head] =
                    total == 0 ? NPP_EMPTY_LSE : (maxima[half] + log2f(total)) * (1 / LOG2_E);
        }
        T::store(o + tile.offset(problem), problem.heads * problem.head_bytes, tile.rows(),
                 problem.head_bytes, queries, sums, factors);
    }

    /* Turns one row's scores into weights, and brings its sums to the new maximum. */
    static NPP_DEVICE void weigh(typename T::Scores &scores, float (&sums)[T::SIZE / 8][4],
                                 int half, float &maximum, float &total) {
        float highest = maximum;
#pragma unroll
        for (int i = 0; i < T::STEP / 4; i++)
            highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
        highest = across_row(highest, [](float a, float b) { return fmaxf(a, b); });
        float fade = fast_exp2(maximum - highest);
        maximum = highest;
        total *= fade;
#pragma unroll
        for (int i = 0; i < T::STEP / 4; i++) {
            float &score = scores[i / 2][2 * half + i % 2];
            score = fast_exp2(score - highest);
            total += score;
        }
#pragma unroll
        for (int i = 0; i < T::SIZE / 4; i++)
            sums[i / 2][2 * half + i % 2] *= fade;
    }
};

} // namespace

void op_attention(Call &call) {
    Heads heads(call, call.in(0));
    Problem problem = heads.problem(call.in(0), call.in(1), call.in(2), &call.op.in[3]);
    Matrix o = heads.output(call.out(0));
    with_variant<false>(call, heads.size, problem.scoring.shaped, [&](auto tiles) {
        using K = Attend<decltype(tiles)>;
        call.launch(K{{}, problem, o.data, (float *)call.out(1).data},
                    problem.most_tiles(problem.tokens, K::ROWS) * problem.heads, 1, K::TILE_BYTES);
    });
    heads.deliver(call.out(0), o);
}

} // namespace npp
