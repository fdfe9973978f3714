/* A softmax whose scores arrive a stretch at a time. */
#ifndef NPP_CPU_SOFTMAX_H
#define NPP_CPU_SOFTMAX_H

#include "functions.h"
#include "matrix.h"

typedef struct {
    float max, sum; /* of the scores so far, and of exp(scale * (score - max)) */
} Softmax;

#define SOFTMAX_EMPTY ((Softmax){-INFINITY, 0})

/* Stretches are whole pairs of vectors. This makes one of `count` scores up to `padded`. */
INLINE void pad_scores(float *scores, int64_t count, int64_t padded) {
    for (int64_t c = count / LANES * LANES; c < padded; c += LANES) {
        vec_store(scores + c, vec_select(vec_lanes() < (int32_t)(count - c), vec_load(scores + c),
                                         vec_splat(-INFINITY)));
    }
}

/* The greatest score, once these are taken in. */
INLINE float softmax_next_max(Softmax softmax, const float *scores, int64_t padded) {
    Vec first = vec_splat(softmax.max), second = first;
    for (int64_t c = 0; c < padded; c += PAIRED_LANES) {
        first = vec_max(vec_load(scores + c), first);
        second = vec_max(vec_load(scores + c + LANES), second);
    }
    return vec_greatest(vec_max(first, second));
}

/* Takes in the scores, and replaces them by cells that hold exp(scale * (score - max)). The scale
 * is positive. Returns the factor by which earlier such weights have shrunk. */
INLINE float softmax_absorb(Softmax *softmax, float max, float *scores, int64_t padded, float scale,
                            bool paired) {
    Vec shift = vec_splat(max == -INFINITY ? 0 : max), sum = vec_zero();
    float factor = scale * LOG2_E;
    for (int64_t c = 0; c < padded; c += PAIRED_LANES) {
        Vec first = vec_exp2((vec_load(scores + c) - shift) * factor, paired);
        Vec second = vec_exp2((vec_load(scores + c + LANES) - shift) * factor, paired);
        vec_write_two(cursor_at(scores, cell_dtype(paired), 0), c, first, second);
        sum += first + second;
    }
    float shrink = vec_exp2((softmax->max - shift) * factor, false)[0];
    *softmax = (Softmax){max, softmax->sum * shrink + vec_sum(sum)};
    return shrink;
}

/* Multiplies a row of whole vectors. */
INLINE void scale_row(float *row, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store(row + i, vec_load(row + i) * factor);
    }
}

#endif
