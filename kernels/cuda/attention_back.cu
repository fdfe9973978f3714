/* Attention's backward pass. With p the probabilities, and delta the row sums of do * o,
 * less dlse:
 *
 *   ds = p * (drop(do v') - delta)     dq = scale ds k     dk = scale ds' q     dv = drop(p)' do
 *
 * One kernel sums over keys for dq, and another over queries for dk and dv. Both recompute p, which
 * is the price of sums in a fixed order. */
#include "attention.cuh"

namespace npp {
namespace {

/* What the first kernel tells the second about each query of each head, [heads, tokens]. */
struct alignas(16) QueryNote {
    float lse; /* in units of log 2 */
    float delta;
    uint32_t stream;
    int place; /* only for shaped scores */
};

template <typename T> struct QueryGradient : T {
    Problem problem;
    const char *upstream, *o;
    const float *lse, *dlse;
    char *dq;
    QueryNote *notes;

    NPP_DEVICE QueryNote take_note(const QueryTile<T> &tile, int half) const {
        int token = tile.token(half), size = problem.head_bytes / T::VALUE_BYTES;
        int64_t offset = problem.query_offset(token, tile.head);
        Matrix left = {(char *)upstream + offset, 1, size, size, T::DTYPE, true}, right = left;
        right.data = (char *)o + offset;
        float delta = 0;
#pragma unroll 4
        for (int start = 0; start < T::SIZE; start += 32) {
            int col = start + threadIdx.x % 4 * 8;
            Values<8> a = decode(left, col < size ? fetch<8>(left, 0, col) : Fetched<8>{});
            Values<8> b = decode(right, col < size ? fetch<8>(right, 0, col) : Fetched<8>{});
#pragma unroll
            for (int i = 0; i < 8; i++)
                delta += a.at[i] * b.at[i];
        }
        int64_t index = (int64_t)token * problem.heads + tile.head;
        return {lse[index] * LOG2_E, row_sum(delta) - (dlse ? dlse[index] : 0),
                problem.dropout.active ? problem.dropout.stream(token, tile.head) : 0,
                T::SHAPED ? npp_place(&problem.scoring, tile.span, token - tile.span.first_query)
                          : 0};
    }

    NPP_DEVICE void run() const {
        QueryTile<T> tile;
        if (!tile.find(problem))
            return;
        char *queries = shared_memory(), *slopes = queries + T::KEPT_BYTES;
        tile.load(problem, queries, problem.q);
        tile.load(problem, slopes, upstream);
        QueryNote own[2] = {take_note(tile, 0), take_note(tile, 1)};
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (threadIdx.x % 4 == 0 && T::own_row() + 8 * half < tile.rows())
                notes[(int64_t)tile.head * problem.tokens + tile.token(half)] = own[half];

        float sums[T::SIZE / 8][4] = {}, scale = problem.scoring.scale;
        tile.stream_keys(problem, [&](int first_key, const char *keys, const char *values) {
            typename T::Scores p, dp;
            T::score(p, queries, keys, tile.crew);
            if constexpr (T::SHAPED) { /* dp waits, to leave registers */
                T::template finish<0>(p);
                tile.shape(problem, p, first_key, [&](int i, float score, float slope) {
                    p[i / 4][i % 4] = fast_exp2(score - own[i / 2 % 2].lse) * slope;
                });
                T::score(dp, slopes, values, tile.crew);
                T::template finish<0>(dp);
            } else {
                T::score(dp, slopes, values, tile.crew);
                T::template finish<1>(p);
#pragma unroll
                for (int i = 0; i < T::STEP / 2; i++) {
                    float &value = p[i / 4][i % 4];
                    value = fast_exp2(value * (scale * LOG2_E) - own[i / 2 % 2].lse);
                }
                T::template finish<0>(dp);
                tile.mask(problem, p, first_key, 0);
            }
            tile.drop(problem, dp, first_key);
#pragma unroll
            for (int i = 0; i < T::STEP / 2; i++)
                p[i / 4][i % 4] *= dp[i / 4][i % 4] - own[i / 2 % 2].delta;
            typename T::Weights ds(p);
            T::accumulate(sums, ds, keys);
            T::template finish<0>(sums);
        });
        T::store(dq + tile.offset(problem), problem.heads * problem.head_bytes, tile.rows(),
                 problem.head_bytes, queries, sums, {scale, scale});
    }
};

/* A block keeps a tile of keys and values, and streams the queries of every head that uses them, so
 * its scores are transposed. Registers hold only 128 columns of dk and dv, or 64 beside shaped
 * scores: a longer head takes several blocks. Queries beyond the span are zeros with zero notes,
 * and add nothing. */
template <typename T> struct KeyGradient : T {
    static constexpr int COLUMNS = lesser(T::SIZE, T::SHAPED ? 64 : 128), PARTS = T::SIZE / COLUMNS;
    static constexpr size_t SHARED_BYTES = T::TILE_BYTES + T::STAGES * T::STEP * sizeof(QueryNote);
    Problem problem;
    const char *upstream;
    const QueryNote *notes;
    char *dk, *dv;

    static NPP_DEVICE QueryNote *staged_notes(int stage) {
        return (QueryNote *)(shared_memory() + T::TILE_BYTES) + stage * T::STEP;
    }

    NPP_DEVICE void load_queries(int stage, const NppSpan &span, int first_query, int head) const {
        int token = span.first_query + first_query, left = span.queries - first_query;
        int stride = problem.heads * problem.head_bytes, own = threadIdx.x;
        int64_t at = problem.query_offset(token, head);
        T::template load<T::STEP>(T::streamed(stage), problem.q + at, stride, left,
                                  problem.head_bytes);
        T::template load<T::STEP>(T::streamed(stage) + T::STEP_BYTES, upstream + at, stride, left,
                                  problem.head_bytes);
        if (own < T::STEP)
            copy_async(staged_notes(stage) + own,
                       notes + (int64_t)head * problem.tokens + token + own, own < left);
    }

    /* From the scores and do v' to drop(p) and ds. `key` is the first of this thread's two. */
    NPP_DEVICE void differentiate(typename T::Scores &p, typename T::Scores &dp,
                                  const QueryNote *noted, int key) const {
        auto each_score = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < T::STEP / 2; i++)
                visit(p[i / 4][i % 4], dp[i / 4][i % 4], noted[T::own_col(i / 4, i)], i / 2 % 2);
        };
        if (problem.dropout.active)
            each_score([&](float &weight, float &slope, const QueryNote &note, int half) {
                float kept = problem.dropout.apply(weight, note.stream, key + 8 * half);
                slope = kept * slope - weight * note.delta;
                weight = kept;
            });
        else
            each_score([](float &weight, float &slope, const QueryNote &note, int) {
                slope = weight * (slope - note.delta);
            });
    }

    /* Likewise, from the products, for shaped scores. Only `queries` of the columns exist. */
    NPP_DEVICE void differentiate_shaped(typename T::Scores &p, typename T::Scores &dp,
                                         const QueryNote *noted, const NppSpan &span, int head,
                                         int key, int queries) const {
#pragma unroll
        for (int i = 0; i < T::STEP / 2; i++) {
            int col = T::own_col(i / 4, i), own = key + i / 2 % 2 * 8;
            const QueryNote &note = noted[col];
            float bend, score = problem.score(span, p[i / 4][i % 4], head, note.place, own, bend);
            float weight = col < queries ? fast_exp2(score - note.lse) : 0;
            float kept = problem.dropout.apply(weight, note.stream, own);
            dp[i / 4][i % 4] = (kept * dp[i / 4][i % 4] - weight * note.delta) * bend;
            p[i / 4][i % 4] = kept;
        }
    }

    NPP_DEVICE void run() const {
        NppSpan span;
        int tile = blockIdx.x / (PARTS * problem.kv_heads);
        int kv_head = blockIdx.x / PARTS % problem.kv_heads, part = blockIdx.x % PARTS;
        if (!problem.locate<T::ROWS, true>(tile, span))
            return;
        int first_key = tile * T::ROWS, rows = span.keys - first_key, crew = T::crew_row();
        int stride = problem.kv_heads * problem.head_bytes;
        int64_t offset = problem.key_offset(span.first_key + first_key, kv_head);
        char *keys = shared_memory(), *values = keys + T::KEPT_BYTES;
        T::template load<T::ROWS>(keys, problem.k + offset, stride, rows, problem.head_bytes);
        T::template load<T::ROWS>(values, problem.v + offset, stride, rows, problem.head_bytes);

        /* The first query to see this tile's row r is edge + r. */
        int edge = first_key - problem.reach<T::SHAPED>(span), start = greater(edge, 0);
        int end = T::SHAPED ? lesser(span.queries,
                                     first_key + T::ROWS - npp_first_seen(&problem.scoring, span))
                            : span.queries;
        float scale = problem.scoring.scale;
        int group = problem.heads / problem.kv_heads, head = kv_head * group, used_head = head;
        int fetched = start, used = start, skipped = part * COLUMNS * T::VALUE_BYTES;
        auto advance = [&](int &query) {
            query = query + T::STEP < end ? query + T::STEP : start;
            return query == start;
        };
        float key_sums[COLUMNS / 8][4] = {}, value_sums[COLUMNS / 8][4] = {};
        T::stream(
            group * pieces(greater(0, end - start), T::STEP),
            [&](int stage) {
                load_queries(stage, span, fetched, head);
                head += advance(fetched);
            },
            [&](int stage) {
                int unseen = edge - used, left = span.queries - used, own_head = used_head;
                used_head += advance(used);
                if (crew >= rows || unseen + crew >= T::STEP)
                    return;
                const char *queries = T::streamed(stage), *slopes = queries + T::STEP_BYTES;
                const QueryNote *noted = staged_notes(stage);
                typename T::Scores p, dp;
                T::score(p, keys, queries, crew);
                T::score(dp, values, slopes, crew);
                T::template finish<1>(p);
                if constexpr (T::SHAPED) {
                    T::template finish<0>(dp);
                    differentiate_shaped(p, dp, noted, span, own_head, first_key + T::own_row(),
                                         left);
                } else {
#pragma unroll
                    for (int i = 0; i < T::STEP / 2; i++) {
                        float &value = p[i / 4][i % 4];
                        value =
                            fast_exp2(value * (scale * LOG2_E) - noted[T::own_col(i / 4, i)].lse);
                    }
                    T::template finish<0>(dp);
                    if (unseen + crew + T::CREW_ROWS > 1)
                        T::hide(p, 0, [&](int half, int col) {
                            return col < unseen + T::own_row() + 8 * half;
                        });
                    differentiate(p, dp, noted, first_key + T::own_row());
                }
                typename T::Weights weights(p), ds(dp);
                T::accumulate(value_sums, weights, slopes + skipped * T::STEP);
                T::accumulate(key_sums, ds, queries + skipped * T::STEP);
                T::template finish<0>(value_sums);
                T::template finish<0>(key_sums);
            });
        int bytes = problem.head_bytes - skipped;
        T::store(dk + offset + skipped, stride, rows, bytes, keys, key_sums, {scale, scale});
        T::store(dv + offset + skipped, stride, rows, bytes, values, value_sums, {1, 1});
    }
};

} // namespace

void op_attention_back(Call &call) {
    Heads heads(call, call.in(1));
    Problem problem = heads.problem(call.in(1), call.in(2), call.in(3), &call.op.in[6]);
    const char *upstream = heads.input(call.in(0)), *o = heads.input(call.in(4));
    Matrix dq = heads.output(call.out(0));
    Matrix dk = heads.output(call.out(1)), dv = heads.output(call.out(2));
    auto *lse = (const float *)call.in(5).data;
    auto *notes = (QueryNote *)call.scratch(sizeof(QueryNote) * problem.tokens * problem.heads);

    /* For the keys that are in no span. */
    combine(call, dk.flat(), {});
    combine(call, dv.flat(), {});
    with_variant<true>(call, heads.size, problem.scoring.shaped, [&](auto tiles) {
        using Q = QueryGradient<decltype(tiles)>;
        using K = KeyGradient<decltype(tiles)>;
        call.launch(
            Q{{}, problem, upstream, o, lse, (const float *)call.in(11).data, dq.data, notes},
            problem.most_tiles(problem.tokens, Q::ROWS) * problem.heads, 1, Q::TILE_BYTES);
        call.launch(K{{}, problem, upstream, notes, dk.data, dv.data},
                    problem.most_tiles(call.in(2).rows, K::ROWS) * problem.kv_heads * K::PARTS, 1,
                    K::SHARED_BYTES);
    });
    heads.deliver(call.out(0), dq);
    heads.deliver(call.out(1), dk);
    heads.deliver(call.out(2), dv);
}

} // namespace npp
