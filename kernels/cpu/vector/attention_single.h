/* Attention's two products for a single query, as in generation. Each key and value is used once,
 * so laying them out for tiles would cost more than the arithmetic. */
#ifndef NPP_CPU_ATTENTION_SINGLE_H
#define NPP_CPU_ATTENTION_SINGLE_H

#include "attention.h"

/* `known` is as in vec_read_as. */
INLINE void score_keys_as(NppDtype known, const Matrix *k, Block keys, const float *query,
                          float *scores) {
    for (int64_t key = 0; key < keys.rows; key++) {
        Cursor row = matrix_at(k, keys.row + key, keys.col);
        Vec sum = vec_zero();
        for (int64_t c = 0; c < keys.cols; c += LANES) {
            sum = vec_fma(vec_read_as(known, row, c, keys.cols), vec_load(query + c), sum);
        }
        scores[key] = vec_sum(sum);
    }
}

INLINE void mix_values_as(NppDtype known, const Matrix *v, Block keys, const float *weights,
                          float *sums) {
    enum { CHAINS = 4 };
    for (int64_t c = 0; c < keys.cols; c += LANES) {
        Vec chains[CHAINS] = {vec_load(sums + c)};
        for (int64_t first = 0; first < keys.rows; first += CHAINS) {
            UNROLLED for (int i = 0; i < CHAINS; i++) { /* the weights past the end are 0 */
                Cursor row = matrix_at(v, keys.row + least(first + i, keys.rows - 1), keys.col);
                chains[i] = vec_fma(vec_read_as(known, row, c, keys.cols),
                                    vec_splat(weights[first + i]), chains[i]);
            }
        }
        vec_store(sums + c, (chains[0] + chains[1]) + (chains[2] + chains[3]));
    }
}

/* Writes a score for each of the keys, and zeros to the end of the last vector. */
INLINE void score_keys(const Attention *attention, Block query, Block keys, float *scores) {
    float values[MAX_HEAD_SIZE];
    npp_matrix_read(&attention->q, query, false, values, attention->stride);
    vec_store(scores + (keys.rows - 1) / LANES * LANES, vec_zero());
    NppDtype dtype = keys.cols % LANES ? ANY_DTYPE : attention->k.dtype;
    if (dtype == NPP_BF16) {
        score_keys_as(NPP_BF16, &attention->k, keys, values, scores);
    } else if (dtype == NPP_F32) {
        score_keys_as(NPP_F32, &attention->k, keys, values, scores);
    } else {
        score_keys_as(ANY_DTYPE, &attention->k, keys, values, scores);
    }
}

/* Adds the keys' values to `sums`, by weights that are 0 from the last to the end of its vector. */
INLINE void mix_values(const Attention *attention, Block keys, const float *weights, float *sums) {
    NppDtype dtype = keys.cols % LANES ? ANY_DTYPE : attention->v.dtype;
    if (dtype == NPP_BF16) {
        mix_values_as(NPP_BF16, &attention->v, keys, weights, sums);
    } else if (dtype == NPP_F32) {
        mix_values_as(NPP_F32, &attention->v, keys, weights, sums);
    } else {
        mix_values_as(ANY_DTYPE, &attention->v, keys, weights, sums);
    }
}

#endif
