/* What attention's two passes share. */
#ifndef NPP_CPU_ATTENTION_H
#define NPP_CPU_ATTENTION_H

#include "launch.h"
#include "scores.h"
#include "softmax.h"
#include "tiles.h"

enum { MAX_HEAD_SIZE = 256 };

typedef struct {
    int64_t begin, end; /* counted from the start of a span */
} Range;

typedef struct {
    const NppLaunch *launch;
    Matrix q, k, v;
    const NppSpan *spans;
    int64_t span_count;
    int64_t heads, group; /* query heads in all, and for each key head */
    int64_t size, stride; /* of a head, and that in whole vectors */
    NppScoring scoring;
    bool paired;
    Dropout dropout;
} Attention;

/* The operands keys, bias, hidden and places follow the spans. */
INLINE Attention attention_of(const NppLaunch *launch, const NppView *qkv, const NppView *spans) {
    const NppAttrs *attrs = &launch->attrs;
    int64_t size = qkv[0].cols / attrs->heads;
    NppScoring scoring = npp_scoring(attrs, spans + 2);
    scoring.shaped |= scoring.scale <= 0; /* the greatest product is then not the greatest score */
    return (Attention){.launch = launch,
                       .q = npp_matrix_of(&qkv[0]),
                       .k = npp_matrix_of(&qkv[1]),
                       .v = npp_matrix_of(&qkv[2]),
                       .spans = spans->data,
                       .span_count = npp_view_count(spans) / 4,
                       .heads = attrs->heads,
                       .group = attrs->heads / attrs->kv_heads,
                       .size = size,
                       .stride = round_up(size, LANES),
                       .scoring = scoring,
                       .paired = is_paired(attrs->compute),
                       .dropout = npp_dropout_of(attrs, spans + 1)};
}

/* Tasks cut the rows of the whole batch into equal parts, and a span into blocks of that size from
 * its own start. This is the span's block that starts in part `part`; it may be empty. */
INLINE Range block_in_part(int64_t first, int64_t count, int64_t part, int64_t size) {
    int64_t begin = (part - first / size) * size;
    return begin < 0 ? (Range){0, 0} : (Range){begin, least(begin + size, count)};
}

INLINE Block query_block(const Attention *attention, NppSpan span, Range queries, int64_t head) {
    return (Block){span.first_query + queries.begin, head * attention->size,
                   queries.end - queries.begin, attention->size};
}

INLINE Block key_block(const Attention *attention, NppSpan span, Range keys, int64_t kv_head) {
    return (Block){span.first_key + keys.begin, kv_head * attention->size, keys.end - keys.begin,
                   attention->size};
}

/* How many of `keys` there are up to the last that the query may see. */
INLINE int64_t visible_keys(const Attention *attention, NppSpan span, int64_t query, Range keys) {
    return most(0,
                least(keys.end, query + 1 + npp_last_seen(&attention->scoring, span)) - keys.begin);
}

/* The first key that the query may see, rounded down to a multiple of `unit`. */
INLINE int64_t first_visible(const Attention *attention, NppSpan span, int64_t query,
                             int64_t unit) {
    return most(0, query + npp_first_seen(&attention->scoring, span)) / unit * unit;
}

INLINE Vec bias_from(const NppScoring *scoring, int64_t head, int32_t place, int32_t key) {
    const float *row = scoring->bias + head * (2 * scoring->distance + 1);
    int32_t first = npp_bias_column(scoring, place, key);
    int32_t last = npp_bias_column(scoring, place, key + LANES - 1);
    if (last - first == LANES - 1) {
        return vec_load(row + first);
    }
    Vec bias = vec_splat(row[first]);
    for (int i = 1; last != first && i < LANES; i++) {
        bias[i] = row[npp_bias_column(scoring, place, key + i)];
    }
    return bias;
}

/* npp_score for the keys from `key` on, and minus infinity for those that are not seen. */
INLINE Vec shaped_scores(const NppScoring *scoring, NppSpan span, Vec products, int64_t head,
                         int32_t place, int32_t key, Vec *slopes) {
    Vec scores = products * scoring->scale;
    *slopes = vec_splat(1);
    if (scoring->softcap != 0) {
        Vec bent = vec_tanh(scores / scoring->softcap);
        scores = bent * scoring->softcap;
        *slopes = 1 - bent * bent;
    }
    if (scoring->bias) {
        scores += bias_from(scoring, head, place, key);
    }
    Ints distances = vec_lanes() + (key - place);
    Ints seen = (distances >= -scoring->before) & (distances <= scoring->after);
    if (scoring->hidden) {
        Ints hidden = {0};
        memcpy(&hidden, scoring->hidden + span.first_key + key,
               sizeof(int32_t) * (size_t)least(LANES, span.keys - key));
        seen &= hidden == 0;
    }
    return vec_select(seen, scores, vec_splat(-INFINITY));
}

/* Asks for the strip of rows after `block`. One head's rows lie too far apart for the processor to
 * foresee. */
INLINE void look_to_next_strip(const Matrix *matrix, Block block) {
    int64_t size = element_bytes(matrix->dtype);
    const char *row = matrix_at(matrix, block.row + block.rows, block.col).data;
    for (int64_t r = 0; r < STRIP_ROWS; r++, row += matrix->stride * size) {
        for (int64_t i = 0; i < block.cols * size; i += CACHE_LINE) {
            prefetch(row + i); /* harmless past the end */
        }
    }
}

/* c [rows, cols] = left * panels over the first `depth` elements, or += that. */
INLINE void multiply_block(const Attention *attention, Left left, const Panels *panels,
                           int64_t rows, int64_t cols, int64_t depth, bool accumulate, float *c,
                           int64_t stride) {
    Extent extent = {.rows = rows,
                     .cols = cols,
                     .end_step = cells_for(depth, attention->paired),
                     .paired = attention->paired,
                     .accumulate = accumulate};
    npp_tiles_multiply(&left, panels, &extent, c, stride);
}

/* Writes `factor` times a row of sums to one head of a result. */
INLINE void write_head(const Attention *attention, Cursor to, const float *sums, float factor) {
    int64_t c = 0, size = attention->size;
    for (; c + PAIRED_LANES <= size; c += PAIRED_LANES) {
        vec_write_two(to, c, vec_load(sums + c) * factor, vec_load(sums + c + LANES) * factor);
    }
    for (; c < size; c += LANES) {
        vec_write(to, c, size, vec_load(sums + c) * factor);
    }
}

#endif
