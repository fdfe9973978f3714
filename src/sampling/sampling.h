/* From one token's logits to the next token, as transformers' logits warpers choose it. */
#ifndef NPP_SAMPLING_H
#define NPP_SAMPLING_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t id;
    float value; /* a logit on the way in, a probability on the way out */
} NppCandidate;

/* The filters are applied in this order. A temperature of 0 keeps the likeliest token alone. */
typedef struct {
    double temperature;
    size_t top_k;                      /* 0 is off */
    double top_p, min_p, typical_p;    /* 1, 0 and 1 are off */
    double epsilon_cutoff, eta_cutoff; /* 0 is off */
} NppSampling;

/* Moves the tokens that may be drawn to the front, in no set order, and returns their count: 0 if
 * every logit is minus infinity. No logit may be NaN or plus infinity. */
size_t npp_candidates_filter(NppCandidate *candidates, size_t count, const NppSampling *sampling);

/* Draws one of those that the filters keep, from logits; -1 if there is none. Each token's luck
 * depends on `key` and its id alone, so probabilities that differ by rounding give the same token
 * unless two nearly tie for it. */
int32_t npp_candidates_draw(NppCandidate *candidates, size_t count, const NppSampling *sampling,
                            uint64_t key);

/* For beam search: turns logits into log-probabilities. If all are minus infinity they stay so. */
void npp_candidates_log_softmax(NppCandidate *candidates, size_t count);

/* Leaves the highest values at the front in falling order, and returns their count: at most `most`,
 * and none is minus infinity. Equal ones keep their order. The rest of the array is lost. */
size_t npp_candidates_best(NppCandidate *candidates, size_t count, size_t most);

#endif
