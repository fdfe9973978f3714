/* Which keys an attention's query sees, and with what score. ops.h has the definition. */
#ifndef NPP_SCORES_H
#define NPP_SCORES_H

#include <math.h>

#include "ops.h"

#define NPP_NO_LIMIT (1 << 29) /* further than any two keys are apart */
#define NPP_EMPTY_LSE (-1e30F) /* of a query that sees no key */

typedef struct {
    const float *bias; /* these three may be NULL */
    const int32_t *hidden, *places;
    int32_t before, after; /* how far from its place a query sees */
    int32_t distance;      /* the greatest that the bias tells apart */
    float scale, softcap;
    bool shaped; /* whether there is more to it than the scale and the causal mask */
} NppScoring;

/* `extras` are the operands bias, hidden and places. */
NPP_INLINE NppScoring npp_scoring(const NppAttrs *attrs, const NppView *extras) {
    NppScoring scoring;
    scoring.bias = (const float *)extras[0].data;
    scoring.hidden = (const int32_t *)extras[1].data;
    scoring.places = (const int32_t *)extras[2].data;
    scoring.before = attrs->window ? attrs->window - 1 : NPP_NO_LIMIT;
    scoring.after = attrs->causal ? 0 : scoring.before;
    scoring.distance = (int32_t)(extras[0].cols / 2);
    scoring.scale = attrs->scale;
    scoring.softcap = attrs->softcap;
    scoring.shaped = attrs->window || attrs->softcap != 0 || extras[0].present ||
                     extras[1].present || extras[2].present;
    return scoring;
}

/* One row of the batch. */
typedef struct {
    int32_t first_query, queries, first_key, keys;
} NppSpan;

/* Query i of the span sees no key before i + npp_first_seen, nor after i + npp_last_seen. */
NPP_INLINE int32_t npp_first_seen(const NppScoring *scoring, NppSpan span) {
    return scoring->places ? -NPP_NO_LIMIT : span.keys - span.queries - scoring->before;
}

NPP_INLINE int32_t npp_last_seen(const NppScoring *scoring, NppSpan span) {
    return scoring->places ? NPP_NO_LIMIT : span.keys - span.queries + scoring->after;
}

/* `query` and `key` count from the start of their span, here and below. */
NPP_INLINE int32_t npp_place(const NppScoring *scoring, NppSpan span, int32_t query) {
    return scoring->places ? scoring->places[span.first_query + query]
                           : query + span.keys - span.queries;
}

NPP_INLINE bool npp_sees(const NppScoring *scoring, NppSpan span, int32_t place, int32_t key) {
    return key < span.keys && key - place >= -scoring->before && key - place <= scoring->after &&
           !(scoring->hidden && scoring->hidden[span.first_key + key]);
}

/* Where in a head's row of the bias a key finds its entry. */
NPP_INLINE int32_t npp_bias_column(const NppScoring *scoring, int32_t place, int32_t key) {
    int32_t column = key - place + scoring->distance;
    return column < 0 ? 0 : column > 2 * scoring->distance ? 2 * scoring->distance : column;
}

/* The score of a key that is seen, from its product with the query. `slope` becomes the score's
 * derivative with respect to the scaled product. */
NPP_INLINE float npp_score(const NppScoring *scoring, float product, int32_t head, int32_t place,
                           int32_t key, float *slope) {
    float score = product * scoring->scale;
    *slope = 1;
    if (scoring->softcap != 0) {
        float bent = tanhf(score / scoring->softcap);
        score = bent * scoring->softcap;
        *slope = 1 - bent * bent;
    }
    int32_t row = head * (2 * scoring->distance + 1);
    return scoring->bias ? score + scoring->bias[row + npp_bias_column(scoring, place, key)]
                         : score;
}

#endif
