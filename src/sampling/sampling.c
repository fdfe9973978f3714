/* Filters and draws. Only what top_k and a bound leave is ever sorted. */
#include "sampling/sampling.h"

#include "random.h"

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

static size_t keep_from(NppCandidate *candidates, size_t count, double least) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (candidates[i].value >= least) {
            candidates[kept++] = candidates[i];
        }
    }
    return kept;
}

/* The first of those with the largest value. */
static NppCandidate best_of(const NppCandidate *candidates, size_t count) {
    NppCandidate best = candidates[0];
    for (size_t i = 1; i < count; i++) {
        best = candidates[i].value > best.value ? candidates[i] : best;
    }
    return best;
}

static void swap(NppCandidate *a, NppCandidate *b) {
    NppCandidate held = *a;
    *a = *b;
    *b = held;
}

/* Restores a heap that has its smallest value at the root. */
static void sift_down(NppCandidate *heap, size_t count, size_t at) {
    for (size_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1].value < heap[child].value;
        if (heap[at].value <= heap[child].value) {
            break;
        }
        swap(&heap[at], &heap[child]);
    }
}

/* Those that tie with the k-th stay too. */
static size_t keep_top_k(NppCandidate *candidates, size_t count, size_t k) {
    for (size_t at = k / 2; at-- > 0;) {
        sift_down(candidates, k, at);
    }
    for (size_t i = k; i < count; i++) {
        if (candidates[i].value > candidates[0].value) {
            swap(&candidates[0], &candidates[i]);
            sift_down(candidates, k, 0);
        }
    }
    return keep_from(candidates, count, candidates[0].value);
}

static size_t normalize(NppCandidate *candidates, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += candidates[i].value;
    }
    for (size_t i = 0; i < count; i++) {
        candidates[i].value = (float)(candidates[i].value / total);
    }
    return count;
}

static int by_falling_value(const void *left, const void *right) {
    const NppCandidate *a = left, *b = right;
    return a->value != b->value ? (a->value < b->value ? 1 : -1) : a->id - b->id;
}

static size_t keep_top_p(NppCandidate *candidates, size_t count, double top_p) {
    /* All that are below this bound together hold less than 1 - top_p. */
    count = keep_from(candidates, count,
                      fmin((1 - top_p) / (double)count, best_of(candidates, count).value));
    qsort(candidates, count, sizeof *candidates, by_falling_value);
    size_t kept = 1;
    for (double mass = candidates[0].value; kept < count && mass < top_p; kept++) {
        mass += candidates[kept].value;
    }
    return normalize(candidates, kept);
}

static double entropy_of(const NppCandidate *candidates, size_t count) {
    double entropy = 0;
    for (size_t i = 0; i < count; i++) {
        entropy -= candidates[i].value > 0 ? candidates[i].value * logf(candidates[i].value) : 0;
    }
    return entropy;
}

/* Keeps those whose surprise is nearest to the entropy. In sorted order they are a run, which grows
 * at whichever end is nearer. */
static size_t keep_typical(NppCandidate *candidates, size_t count, double typical_p) {
    double entropy = entropy_of(candidates, count), centre = exp(-entropy), mass = 0;
    qsort(candidates, count, sizeof *candidates, by_falling_value);
    size_t first = 0;
    while (first < count && candidates[first].value > centre) {
        first++;
    }
    size_t stop = first;
    while (stop == first || (mass < typical_p && stop - first < count)) {
        double above = first > 0 ? logf(candidates[first - 1].value) + entropy : INFINITY;
        double below = stop < count ? -logf(candidates[stop].value) - entropy : INFINITY;
        size_t next = first > 0 && above <= below ? --first : stop++;
        mass += candidates[next].value;
    }
    for (size_t i = first; i < stop; i++) {
        candidates[i - first] = candidates[i];
    }
    return normalize(candidates, stop - first);
}

/* The likeliest always stays. */
static size_t keep_likely(NppCandidate *candidates, size_t count, double least) {
    least = fmin(least, best_of(candidates, count).value);
    return normalize(candidates, keep_from(candidates, count, least));
}

size_t npp_candidates_filter(NppCandidate *candidates, size_t count, const NppSampling *sampling) {
    NppCandidate best = best_of(candidates, count);
    if (isinf(best.value)) {
        return 0;
    }
    if (sampling->temperature == 0) {
        candidates[0] = (NppCandidate){best.id, 1};
        return 1;
    }
    if (sampling->top_k > 0 && sampling->top_k < count) {
        count = keep_top_k(candidates, count, sampling->top_k);
    }
    for (size_t i = 0; i < count; i++) {
        double gap = (double)candidates[i].value - best.value;
        candidates[i].value = expf((float)fmax(gap / sampling->temperature, -200));
    }
    count = normalize(candidates, keep_from(candidates, count, 0x1p-100));
    if (sampling->top_p < 1) {
        count = keep_top_p(candidates, count, sampling->top_p);
    }
    if (sampling->min_p > 0) {
        count = keep_likely(candidates, count, sampling->min_p * best_of(candidates, count).value);
    }
    if (sampling->typical_p < 1) {
        count = keep_typical(candidates, count, sampling->typical_p);
    }
    if (sampling->epsilon_cutoff > 0) {
        count = keep_likely(candidates, count, sampling->epsilon_cutoff);
    }
    if (sampling->eta_cutoff > 0) {
        double eta = sampling->eta_cutoff, entropy = entropy_of(candidates, count);
        count = keep_likely(candidates, count, fmin(eta, sqrt(eta) * exp(-entropy)));
    }
    return count;
}

static inline uint32_t luck_of(int32_t id, uint64_t key) {
    return npp_luck((uint32_t)id, (uint32_t)key, (uint32_t)(key >> 32));
}

/* A race: each token waits an exponential time whose rate is its probability. */
static int32_t race(const NppCandidate *candidates, size_t count, uint64_t key) {
    int32_t winner = candidates[0].id;
    double soonest = INFINITY;
    for (size_t i = 0; i < count; i++) {
        double unit = (luck_of(candidates[i].id, key) + 0.5) * 0x1p-32;
        double limit = soonest * candidates[i].value;
        if (unit < limit && -log1p(-unit) < limit) { /* the first test spares most logarithms */
            soonest = -log1p(-unit) / candidates[i].value;
            winner = candidates[i].id;
        }
    }
    return winner;
}

/* The same race in logarithms, which needs no probabilities. A token's luck has at least
 * 2^-(leading zeros + 2) as its time, and that alone rules out nearly all. */
static int32_t race_logits(const NppCandidate *candidates, size_t count, double temperature,
                           uint64_t key) {
    int32_t winner = -1;
    double leader = -FLT_MAX, head_start = -INFINITY, coldness = 1 / temperature;
    for (size_t i = 0; i < count; i++) {
        uint32_t luck = luck_of(candidates[i].id, key);
        double lead = (candidates[i].value - leader) * coldness;
        if (lead + (__builtin_clz(luck | 1) + 2) * M_LN2 > head_start) {
            double own = npp_gumbel(luck);
            if (lead + own > head_start) {
                winner = candidates[i].id;
                leader = candidates[i].value;
                head_start = own;
            }
        }
    }
    return winner;
}

int32_t npp_candidates_draw(NppCandidate *candidates, size_t count, const NppSampling *sampling,
                            uint64_t key) {
    bool keeps_all = sampling->temperature > 0 && sampling->top_k == 0 && sampling->top_p >= 1 &&
                     sampling->min_p == 0 && sampling->typical_p >= 1 &&
                     sampling->epsilon_cutoff == 0 && sampling->eta_cutoff == 0;
    if (keeps_all) {
        return race_logits(candidates, count, sampling->temperature, key);
    }
    count = npp_candidates_filter(candidates, count, sampling);
    return count > 0 ? race(candidates, count, key) : -1;
}

void npp_candidates_log_softmax(NppCandidate *candidates, size_t count) {
    float largest = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        largest = candidates[i].value > largest ? candidates[i].value : largest;
    }
    if (largest == -INFINITY) {
        return;
    }
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += expf(candidates[i].value - largest);
    }
    float log_total = (float)log(total);
    for (size_t i = 0; i < count; i++) {
        candidates[i].value = candidates[i].value - largest - log_total;
    }
}

size_t npp_candidates_best(NppCandidate *candidates, size_t count, size_t most) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        NppCandidate next = candidates[i];
        if (next.value <= (kept == most ? candidates[kept - 1].value : -INFINITY)) {
            continue;
        }
        size_t at = kept < most ? kept++ : kept - 1;
        for (; at > 0 && candidates[at - 1].value < next.value; at--) {
            candidates[at] = candidates[at - 1];
        }
        candidates[at] = next;
    }
    return kept;
}
