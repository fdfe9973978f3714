/* Log-probabilities of targets, from logits or fused with the head.
 *
 * The fused op walks the vocabulary in chunks, as attention walks keys: a chunk's f32 logits become
 * weights exp(logit - running maximum), and a second product adds the weighted rows of the head to
 * a running total. The target itself stays out of both sums, so that a probability near 1 loses
 * nothing to cancellation. A cap multiplies each row of the head by its slope at that logit. */
#include <float.h>

#include "loops.cuh"
#include "steps.cuh"

namespace npp {
namespace {

constexpr int CHUNK_WORDS = 8192; /* a block holds one token's logits in its registers */
constexpr int CHUNK_TOKENS = 4096;

/* Of one token, over the chunks so far. */
struct Running {
    float maximum;
    float others; /* the sum of exp(logit - maximum), but for the target */
    float target; /* its logit */
};

NPP_DEVICE float capped(float logit, float cap) {
    return cap != 0 ? cap * tanhf(logit / cap) : logit;
}

/* The slope of the cap, from the logit that it gave. */
NPP_DEVICE float cap_slope(float logit, float cap) {
    return 1 - (logit / cap) * (logit / cap);
}

/* Whether there is a cap is a parameter, so that heads without one keep their registers. */
template <bool CAPS> struct WeighChunk : Kernel {
    static constexpr int LOADS = CHUNK_WORDS / THREADS / 8;
    static constexpr int RESIDENT_BLOCKS = 3;
    Matrix logits, weights, total; /* the last two may be absent */
    Running *running;
    const int32_t *targets;
    int first_word;
    float cap;

    NPP_DEVICE void run() const {
        int64_t row = blockIdx.x;
        int words = (int)logits.cols, target = greater(targets[row], -1) - first_word;
        Running before = first_word ? running[row] : Running{-FLT_MAX, 0, 0};
        Fetched<8> fetched[LOADS];
        auto col_of = [](int load) { return (load * THREADS + (int)threadIdx.x) * 8; };
        Matrix exact = logits;
        exact.dtype = NPP_F32;
#pragma unroll
        for (int load = 0; load < LOADS; load++)
            fetched[load] =
                col_of(load) < words ? fetch<8>(exact, row, col_of(load)) : Fetched<8>{};

        Values<8> values[LOADS];
        float maximum = before.maximum;
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            values[load] = decode_as<NPP_F32>(fetched[load]);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float logit = CAPS ? capped(values[load].at[i], cap) : values[load].at[i];
                values[load].at[i] = col_of(load) + i < words ? logit : -INFINITY;
                maximum = fmaxf(maximum, values[load].at[i]);
            }
        }
        Team team = {THREADS, (int)threadIdx.x, row, total.cols};
        maximum = team.maximum(maximum);

        float others = 0;
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float &value = values[load].at[i];
                float slope = CAPS ? fmaxf(cap_slope(value, cap), 0) : 1;
                value = col_of(load) + i == target ? 0 : fast_exp2((value - maximum) * LOG2_E);
                others += value;
                value *= slope;
            }
            if (weights.present && col_of(load) < words)
                write(weights, row, col_of(load), values[load]);
        }
        others = team.sum(others);

        float fade = expf(before.maximum - maximum);
        if (threadIdx.x == 0)
            running[row] = {maximum, before.others * fade + others,
                            target >= 0 && target < words
                                ? capped(read<1>(exact, row, target).at[0], CAPS ? cap : 0)
                                : before.target};
        if (first_word && fade != 1)
            for (int64_t col = threadIdx.x; col < total.cols; col += THREADS)
                ((float *)total.data)[row * total.stride + col] *= fade;
    }
};

struct Conclude {
    float *logprobs;
    Matrix slope, total, w;
    const Running *running;
    const int32_t *targets;
    float cap;

    template <int W> NPP_DEVICE void at(int64_t row, int64_t col) const {
        int32_t target = targets[row];
        bool counts = target >= 0 && target < w.rows;
        Running sums = running[row];
        float own = sums.target - sums.maximum, all = sums.others + expf(own);
        if (col == 0)
            logprobs[row] = counts ? own - logf(all) : 0;
        if (!slope.present)
            return;
        Values<W> values = {};
        if (counts) {
            Values<W> weighted = read<W>(total, row, col);
            values = read<W>(w, target, col);
            float share = 1 / all;
            float others = sums.others * (cap != 0 ? cap_slope(sums.target, cap) : 1);
#pragma unroll
            for (int i = 0; i < W; i++)
                values.at[i] = (values.at[i] * others - weighted.at[i]) * share;
        }
        write(slope, row, col, values);
    }
};

void walk_vocabulary(Call &call, int64_t first_token, int64_t tokens) {
    Scope scope{call};
    NppDtype compute = call.op.attrs.compute;
    float cap = call.op.attrs.softcap;
    Matrix w = call.in(1), bias = call.in(2);
    auto own_rows = [&](Matrix x) { return x.window(first_token, tokens, 0, x.cols); };
    auto own_values = [&](Matrix x) { return x.flat().window(0, 1, first_token, tokens).data; };
    Matrix h = staged(call, own_rows(call.in(0)), compute), slope = own_rows(call.out(1));
    auto *targets = (const int32_t *)own_values(call.in(3));
    auto *running = (Running *)call.scratch(tokens * sizeof(Running));

    int64_t room = lesser<int64_t>(CHUNK_WORDS, pieces(w.rows, 8) * 8);
    Matrix all_logits = call.temporary(NPP_F32, tokens, room);
    Matrix all_weights = slope.present ? call.temporary(compute, tokens, room) : Matrix{};
    Matrix total = slope.present ? call.temporary(NPP_F32, tokens, h.cols) : Matrix{};

    for (int64_t first = 0; first < w.rows; first += CHUNK_WORDS) {
        Scope chunk_scope{call};
        int64_t words = lesser<int64_t>(CHUNK_WORDS, w.rows - first);
        Matrix part = staged(call, w.window(first, words, 0, w.cols), compute);
        Matrix logits = all_logits.window(0, tokens, 0, words);
        Matrix weights = all_weights.window(0, tokens, 0, words);
        if (bias.present)
            combine(call, logits, {}, {}, bias.flat().window(0, 1, first, words));
        product(call, logits, 1, {h, false}, {part, true}, bias.present ? logits : Matrix{});
        if (cap != 0)
            call.launch(
                WeighChunk<true>{{}, logits, weights, total, running, targets, (int)first, cap},
                tokens, 1, Team::SHARED_BYTES);
        else
            call.launch(
                WeighChunk<false>{{}, logits, weights, total, running, targets, (int)first, 0},
                tokens, 1, Team::SHARED_BYTES);
        if (slope.present)
            product(call, total, 1, {weights, false}, {part, false}, first ? total : Matrix{});
    }
    Conclude conclude{(float *)own_values(call.out(0)), slope, total, w, running, targets, cap};
    each_element(call, conclude, tokens, slope.present ? slope.cols : 1,
                 slope.present && slope.wide());
}

/* Forward, or backward if there is a `dlogits`. */
struct Pick {
    Matrix logits, dlogits;
    float *pairs; /* or their gradients */
    const int32_t *targets;
    int32_t first_word;

    template <int W> NPP_DEVICE void at(const Team &team) const {
        int64_t target = (int64_t)targets[team.row] - first_word;
        float *pair = pairs + 2 * team.row;
        float maximum = -FLT_MAX, sum = 0;
        team.columns<W>([&](int64_t col) {
            Values<W> values = read<W>(logits, team.row, col);
#pragma unroll
            for (int i = 0; i < W; i++)
                maximum = fmaxf(maximum, values.at[i]);
        });
        maximum = team.maximum(maximum);
        team.columns<W>([&](int64_t col) {
            Values<W> values = read<W>(logits, team.row, col);
#pragma unroll
            for (int i = 0; i < W; i++)
                sum += fast_exp2((values.at[i] - maximum) * LOG2_E);
        });
        sum = team.sum(sum);
        if (!dlogits.present) {
            if (team.leads()) {
                bool is_here = target >= 0 && target < logits.cols;
                pair[0] = is_here ? read<1>(logits, team.row, target).at[0] : 0;
                pair[1] = maximum + logf(sum);
            }
            return;
        }
        float chosen = pair[0], share = pair[1] / sum;
        team.columns<W>([&](int64_t col) {
            Values<W> values = read<W>(logits, team.row, col);
#pragma unroll
            for (int i = 0; i < W; i++)
                values.at[i] = (col + i == target ? chosen : 0) +
                               fast_exp2((values.at[i] - maximum) * LOG2_E) * share;
            write(dlogits, team.row, col, values);
        });
    }

    void issue(Call &call) const {
        each_row(call, *this, logits.rows, logits.cols, logits.wide());
    }
};

} // namespace

/* The tokens go in equal runs, to avoid a small last one. A plan is for the longest possible. */
void op_token_logprobs(Call &call) {
    int64_t tokens = call.in(0).rows;
    if (!call.running())
        return walk_vocabulary(call, 0, lesser<int64_t>(tokens, CHUNK_TOKENS));
    for (int64_t first = 0, runs = pieces(tokens, CHUNK_TOKENS); runs > 0; runs--) {
        int64_t left = tokens - first, length = lesser(left, pieces(left, 8 * (int)runs) * 8);
        walk_vocabulary(call, first, length);
        first += length;
    }
}

void op_pick_logits(Call &call) {
    Pick{call.in(0),
         {},
         (float *)call.out(0).data,
         (const int32_t *)call.in(1).data,
         call.op.attrs.offset}
        .issue(call);
}

void op_pick_logits_back(Call &call) {
    Pick{call.in(1), call.out(0), (float *)call.in(0).data, (const int32_t *)call.in(2).data,
         call.op.attrs.offset}
        .issue(call);
}

} // namespace npp
