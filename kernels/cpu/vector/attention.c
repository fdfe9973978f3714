/* Attention's forward pass. A task takes a block of one head's queries past the keys, block by
 * block, and only a strip of scores ever exists. */
#include "attention_single.h"

enum { MAX_QUERIES = 256, MIN_QUERIES = 32, KEYS = 256, SCORE_STRIDE = KEYS + 16 };

typedef struct {
    float scores[STRIP_ROWS * SCORE_STRIDE]; /* each row gives way to its weights, as cells */
    Cell queries[STRIP_ROWS * MAX_HEAD_SIZE], keys[KEYS * MAX_HEAD_SIZE],
        values[KEYS * MAX_HEAD_SIZE];
    float sums[MAX_QUERIES * MAX_HEAD_SIZE];
    Softmax softmax[MAX_QUERIES];
} Scratch;
_Static_assert(sizeof(Scratch) <= NPP_SCRATCH_BYTES, "too large");

typedef struct {
    Attention attention;
    int64_t block_size;
} Job;

/* A block of queries meeting a block of keys. */
typedef struct {
    const Attention *attention;
    NppSpan span;
    int64_t head;
    Range queries, keys;
    Panels key_panels, value_panels;
    Scratch *scratch;
} Meeting;

static void shape_row(const Meeting *meeting, int64_t query, float *scores, int64_t count) {
    const NppScoring *scoring = &meeting->attention->scoring;
    int32_t place = npp_place(scoring, meeting->span, (int32_t)query);
    for (int64_t c = 0; c < count; c += LANES) {
        Vec unused;
        vec_store(scores + c,
                  shaped_scores(scoring, meeting->span, vec_load(scores + c), meeting->head, place,
                                (int32_t)(meeting->keys.begin + c), &unused));
    }
}

/* Turns the strip's products into weights. All maxima come first, so that no row waits for its own.
 */
INLINE void weigh_strip(const Meeting *meeting, Range strip, int64_t cols, bool paired) {
    const Attention *attention = meeting->attention;
    Scratch *scratch = meeting->scratch;
    int64_t rows = strip.end - strip.begin, first = strip.begin - meeting->queries.begin;
    int64_t padded = round_up(cols, PAIRED_LANES), size = attention->size;
    for (int64_t r = 0; r < rows; r++) {
        float *scores = scratch->scores + r * SCORE_STRIDE;
        int64_t count = visible_keys(attention, meeting->span, strip.begin + r, meeting->keys);
        if (attention->scoring.shaped) {
            shape_row(meeting, strip.begin + r, scores, count);
        }
        pad_scores(scores, count, padded);
    }
    float maxima[STRIP_ROWS], scale = attention->scoring.shaped ? 1 : attention->scoring.scale;
    for (int64_t r = 0; r < rows; r++) {
        maxima[r] = softmax_next_max(scratch->softmax[first + r],
                                     scratch->scores + r * SCORE_STRIDE, padded, scale);
    }
    for (int64_t r = 0; r < rows; r++) {
        float shrink = softmax_absorb(&scratch->softmax[first + r], maxima[r],
                                      scratch->scores + r * SCORE_STRIDE, padded, scale, paired);
        scale_row(scratch->sums + (first + r) * attention->stride, size, shrink);
    }
}

static void attend_strip(const Meeting *meeting, Range strip) {
    const Attention *attention = meeting->attention;
    Scratch *scratch = meeting->scratch;
    bool paired = attention->paired && meeting->span.queries > 1;
    int64_t cols = visible_keys(attention, meeting->span, strip.end - 1, meeting->keys);
    if (cols == 0 || first_visible(attention, meeting->span, strip.begin, 1) >= meeting->keys.end) {
        return;
    }
    Block block = query_block(attention, meeting->span, strip, meeting->head);
    Block keys = key_block(attention, meeting->span,
                           (Range){meeting->keys.begin, meeting->keys.begin + cols},
                           meeting->head / attention->group);
    if (meeting->span.queries == 1) {
        score_keys(attention, block, keys, scratch->scores);
    } else {
        Left queries = npp_left_along(&attention->q, block, paired, scratch->queries);
        multiply_block(attention, queries, &meeting->key_panels, block.rows, cols, attention->size,
                       false, scratch->scores, SCORE_STRIDE);
    }

    look_to_next_strip(&attention->q, block);
    if (HAS_BF16 && paired) {
        weigh_strip(meeting, strip, cols, true);
    } else {
        weigh_strip(meeting, strip, cols, false);
    }
    float *sums = scratch->sums + (strip.begin - meeting->queries.begin) * attention->stride;
    Dropout dropout = attention->dropout;
    dropout.head = (uint32_t)meeting->head;
    npp_dropout_apply(&dropout, (Block){block.row, meeting->keys.begin, block.rows, cols}, paired,
                      scratch->scores, SCORE_STRIDE);

    if (meeting->span.queries == 1) {
        mix_values(attention, keys, scratch->scores, sums);
        return;
    }
    Left weights = {scratch->scores, SCORE_STRIDE, 1};
    multiply_block(attention, weights, &meeting->value_panels, block.rows, attention->size, cols,
                   true, sums, attention->stride);
}

static void write_results(const Meeting *meeting) {
    const Attention *attention = meeting->attention;
    const NppView *o = &attention->launch->out[0];
    float *lse = attention->launch->out[1].data;
    Block block = query_block(attention, meeting->span, meeting->queries, meeting->head);
    for (int64_t r = 0; r < block.rows; r++) {
        Softmax softmax = meeting->scratch->softmax[r];
        write_head(attention, element_of(o, block.row + r, block.col),
                   meeting->scratch->sums + r * attention->stride,
                   softmax.sum == 0 ? 0 : attention->dropout.gain / softmax.sum);
        lse[(block.row + r) * attention->heads + meeting->head] =
            softmax.sum == 0 ? NPP_EMPTY_LSE : softmax.max + logf(softmax.sum);
    }
}

static void attend(Meeting *meeting) {
    const Attention *attention = meeting->attention;
    Scratch *scratch = meeting->scratch;
    Range queries = meeting->queries;
    int64_t rows = queries.end - queries.begin;
    memset(scratch->sums, 0, sizeof(float) * (size_t)(rows * attention->stride));
    for (int64_t r = 0; r < rows; r++) {
        scratch->softmax[r] = SOFTMAX_EMPTY;
    }
    int64_t keys =
        visible_keys(attention, meeting->span, queries.end - 1, (Range){0, meeting->span.keys});
    for (int64_t key = first_visible(attention, meeting->span, queries.begin, KEYS); key < keys;
         key += KEYS) {
        meeting->keys = (Range){key, least(key + KEYS, keys)};
        Block block =
            key_block(attention, meeting->span, meeting->keys, meeting->head / attention->group);
        if (meeting->span.queries > 1) {
            meeting->key_panels =
                npp_panels_along(&attention->k, block, attention->paired, scratch->keys);
            meeting->value_panels =
                npp_panels_across(&attention->v, block, attention->paired, scratch->values);
        }
        for (int64_t query = queries.begin; query < queries.end; query += STRIP_ROWS) {
            attend_strip(meeting, (Range){query, least(query + STRIP_ROWS, queries.end)});
        }
    }
    write_results(meeting);
}

static void run_task(const void *argument, int64_t task, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    int64_t part = task / attention->heads;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        Range queries = block_in_part(span.first_query, span.queries, part, job->block_size);
        if (queries.begin < queries.end) {
            attend(&(Meeting){.attention = attention,
                              .span = span,
                              .head = task % attention->heads,
                              .queries = queries,
                              .scratch = scratch});
        }
    }
}

KERNEL(attention) {
    Job job = {attention_of(launch, &launch->in[0], &launch->in[3]), MAX_QUERIES};
    int64_t count = launch->in[0].rows, heads = job.attention.heads;
    while (job.block_size > MIN_QUERIES &&
           divide_up(count, job.block_size) * heads < 4L * npp_team_size(cpu->team)) {
        job.block_size /= 2;
    }

    npp_team_run(cpu->team, run_task, &job, divide_up(count, job.block_size) * heads, 1);
}
