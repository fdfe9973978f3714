/* Attention's backward pass, which recomputes the weights block by block from `lse`.
 *
 * dk and dv are sums over queries and dq is a sum over keys. A task that takes one key head of a
 * whole span makes all three, in five products. When there are too few such tasks for the team, or
 * a span is too long, one sweep over blocks of keys makes dk and dv and another over blocks of
 * queries makes dq, in seven. Both ways add in the same order. */
#include "attention.h"

enum {
    QUERIES = 8 * STRIP_ROWS,
    KEYS = 128,
    SCORE_STRIDE = KEYS + 16,
    DQ_FLOATS = 640 << 10,
};

typedef struct {
    float weights[QUERIES * SCORE_STRIDE],
        slopes[QUERIES * SCORE_STRIDE]; /* p, and d loss / d score */
    Cell left[LEFT_ROWS * MAX_HEAD_SIZE];
    Cell keys[KEYS * MAX_HEAD_SIZE], values[KEYS * MAX_HEAD_SIZE],
        keys_across[KEYS * MAX_HEAD_SIZE];
    Cell rows_across[QUERIES * MAX_HEAD_SIZE];
    float dk[KEYS * MAX_HEAD_SIZE], dv[KEYS * MAX_HEAD_SIZE];
    float dq[DQ_FLOATS]; /* [head of the task][query of the task] */
} Scratch;
_Static_assert(sizeof(Scratch) <= NPP_SCRATCH_BYTES, "too large");

typedef struct {
    Attention attention;
    Matrix d_o;
    const float *lse;
    float *offsets; /* [T, heads]: the dot product of do and o, less dlse */
} Job;

/* Some queries and keys of a span, for heads that share a key head. */
typedef struct {
    const Job *job;
    NppSpan span;
    Range heads, queries, keys;
    bool makes_dq, makes_dkv;
    Scratch *scratch;
} Task;

/* A block of one head's queries meeting a block of keys. */
typedef struct {
    const Task *task;
    int64_t head;
    Range queries, keys;
    Panels key_panels, value_panels, keys_across;
} Meeting;

WORKSPACE(attention_back) {
    return sizeof(float) * (size_t)npp_view_count(&launch->in[5]);
}

static void offsets_row(const NppLaunch *launch, int64_t row) {
    int64_t heads = launch->attrs.heads, size = launch->in[0].cols / heads;
    Cursor d_o = row_of(&launch->in[0], row), o = row_of(&launch->in[4], row);
    const float *dlse = launch->in[11].data;
    for (int64_t head = 0; head < heads; head++) {
        Vec sum = vec_zero();
        for (int64_t c = head * size, end = c + size; c < end; c += LANES) {
            sum = vec_fma(vec_read(d_o, c, end), vec_read(o, c, end), sum);
        }
        int64_t index = row * heads + head;
        ((float *)launch->workspace)[index] = vec_sum(sum) - (dlse ? dlse[index] : 0);
    }
}

/* Turns a query's products into weights, and the gradients of its weights into those of its scaled
 * products. */
static void differentiate_row(const Meeting *meeting, int64_t query, int64_t cols, float *weights,
                              float *slopes) {
    const Job *job = meeting->task->job;
    const NppScoring *scoring = &job->attention.scoring;
    NppSpan span = meeting->task->span;
    int64_t index = (span.first_query + query) * job->attention.heads + meeting->head;
    int64_t count = visible_keys(&job->attention, span, query, meeting->keys);
    int32_t place = npp_place(scoring, span, (int32_t)query);
    float scale = scoring->scale, lse = job->lse[index];
    Vec gain = vec_splat(job->attention.dropout.gain), offset = vec_splat(-job->offsets[index]);
    for (int64_t c = 0; scoring->shaped && c < count; c += LANES) {
        Vec bend;
        Vec scores = shaped_scores(scoring, span, vec_load(weights + c), meeting->head, place,
                                   (int32_t)(meeting->keys.begin + c), &bend);
        Vec weight = vec_first(vec_exp_bounded(scores - lse), count - c, 0);
        vec_store(weights + c, weight);
        vec_store(slopes + c, vec_first(weight * bend * vec_fma(vec_load(slopes + c), gain, offset),
                                        count - c, 0));
    }
    for (int64_t c = 0, end = scoring->shaped ? 0 : count; c < end; c += LANES) {
        Vec weight = vec_first(vec_exp_bounded(vec_load(weights + c) * scale - lse), count - c, 0);
        vec_store(weights + c, weight);
        vec_store(slopes + c, weight * vec_fma(vec_load(slopes + c), gain, offset));
    }
    clear_columns(weights, count, cols);
    clear_columns(slopes, count, cols);
}

static float *dq_of(const Task *task, int64_t head, int64_t query) {
    int64_t row = (head - task->heads.begin) * (task->queries.end - task->queries.begin) + query -
                  task->queries.begin;
    return task->scratch->dq + row * task->job->attention.stride;
}

/* Leaves the strip's weights and slopes in the scratch, `padded` wide, and adds to dq. */
static void meet_strip(const Meeting *meeting, Range strip, int64_t padded) {
    const Task *task = meeting->task;
    const Attention *attention = &task->job->attention;
    Scratch *scratch = task->scratch;
    bool paired = attention->paired;
    Block block = query_block(attention, task->span, strip, meeting->head);
    int64_t cols = visible_keys(attention, task->span, strip.end - 1, meeting->keys);
    float *weights = scratch->weights + (strip.begin - meeting->queries.begin) * SCORE_STRIDE;
    float *slopes = scratch->slopes + (strip.begin - meeting->queries.begin) * SCORE_STRIDE;
    Left left = npp_left_along(&attention->q, block, paired, scratch->left);
    multiply_block(attention, left, &meeting->key_panels, block.rows, cols, attention->size, false,
                   weights, SCORE_STRIDE);
    left = npp_left_along(&task->job->d_o, block, paired, scratch->left);
    multiply_block(attention, left, &meeting->value_panels, block.rows, cols, attention->size,
                   false, slopes, SCORE_STRIDE);

    Dropout dropout = attention->dropout;
    dropout.head = (uint32_t)meeting->head;
    Block scores = {block.row, meeting->keys.begin, block.rows, cols};
    npp_dropout_apply(&dropout, scores, false, slopes, SCORE_STRIDE);
    for (int64_t r = 0; r < block.rows; r++) {
        differentiate_row(meeting, strip.begin + r, padded, weights + r * SCORE_STRIDE,
                          slopes + r * SCORE_STRIDE);
    }
    if (task->makes_dkv) {
        npp_dropout_apply(&dropout, scores, false, weights, SCORE_STRIDE);
    }
    if (task->makes_dq) {
        Matrix matrix = f32_matrix(slopes, SCORE_STRIDE);
        Block whole = {0, 0, block.rows, round_up(cols, PAIRED_LANES)};
        left = npp_left_along(&matrix, whole, paired, scratch->left);
        multiply_block(attention, left, &meeting->keys_across, block.rows, attention->size, cols,
                       true, dq_of(task, meeting->head, strip.begin), attention->stride);
    }
}

/* sums [keys, size] += factors' rows, leaving out the queries that come before each strip of keys.
 */
static void add_to_keys(const Meeting *meeting, const float *factors, const Matrix *rows,
                        int64_t cols, float *sums) {
    const Task *task = meeting->task;
    const Attention *attention = &task->job->attention;
    bool paired = attention->paired;
    Block block = query_block(attention, task->span, meeting->queries, meeting->head);
    Panels panels = npp_panels_across(rows, block, paired, task->scratch->rows_across);
    Matrix matrix = f32_matrix(factors, SCORE_STRIDE);
    int64_t lag = meeting->keys.begin - meeting->queries.begin -
                  npp_last_seen(&attention->scoring, task->span);
    Left left = {factors, 1, SCORE_STRIDE};
    for (int64_t key = 0; key < cols; key += STRIP_ROWS) {
        if (paired && key % LEFT_ROWS == 0) {
            Block part = {0, key, block.rows, round_up(least(LEFT_ROWS, cols - key), LANES)};
            left = npp_left_across(&matrix, part, true, task->scratch->left);
        }
        int64_t unseen = most(0, lag + key);
        Extent extent = {.rows = least(STRIP_ROWS, cols - key),
                         .cols = attention->size,
                         .first_row = paired ? key % LEFT_ROWS : key,
                         .first_step = paired ? unseen / 2 : unseen,
                         .end_step = cells_for(block.rows, paired),
                         .paired = paired,
                         .accumulate = true};
        npp_tiles_multiply(&left, &panels, &extent, sums + key * attention->stride,
                           attention->stride);
    }
}

static void meet(const Meeting *meeting) {
    const Task *task = meeting->task;
    const Job *job = task->job;
    Range queries = meeting->queries;
    int64_t cols = visible_keys(&job->attention, task->span, queries.end - 1, meeting->keys);
    if (cols == 0) {
        return;
    }
    for (int64_t query = queries.begin; query < queries.end; query += STRIP_ROWS) {
        meet_strip(meeting, (Range){query, least(query + STRIP_ROWS, queries.end)},
                   round_up(cols, PAIRED_LANES));
    }
    if (task->makes_dkv) {
        add_to_keys(meeting, task->scratch->weights, &job->d_o, cols, task->scratch->dv);
        add_to_keys(meeting, task->scratch->slopes, &job->attention.q, cols, task->scratch->dk);
    }
}

static void write_block(const Attention *attention, const NppView *result, Block block,
                        const float *sums, float factor) {
    for (int64_t r = 0; r < block.rows; r++) {
        write_head(attention, element_of(result, block.row + r, block.col),
                   sums + r * attention->stride, factor);
    }
}

static void run_keys(const Task *task, Range keys) {
    const Attention *attention = &task->job->attention;
    Scratch *scratch = task->scratch;
    Block block = key_block(attention, task->span, keys, task->heads.begin / attention->group);
    Meeting meeting = {.task = task, .keys = keys};
    meeting.key_panels = npp_panels_along(&attention->k, block, attention->paired, scratch->keys);
    meeting.value_panels =
        npp_panels_along(&attention->v, block, attention->paired, scratch->values);
    if (task->makes_dq) {
        meeting.keys_across =
            npp_panels_across(&attention->k, block, attention->paired, scratch->keys_across);
    }
    if (task->makes_dkv) {
        memset(scratch->dk, 0, sizeof(float) * (size_t)(block.rows * attention->stride));
        memset(scratch->dv, 0, sizeof(float) * (size_t)(block.rows * attention->stride));
    }
    Range seeing = {
        most(task->queries.begin, keys.begin - npp_last_seen(&attention->scoring, task->span)),
        least(task->queries.end, keys.end - npp_first_seen(&attention->scoring, task->span))};
    for (meeting.head = task->heads.begin; meeting.head < task->heads.end; meeting.head++) {
        for (int64_t query = seeing.begin; query < seeing.end; query += QUERIES) {
            meeting.queries = (Range){query, least(query + QUERIES, seeing.end)};
            meet(&meeting);
        }
    }
    if (task->makes_dkv) {
        write_block(attention, &attention->launch->out[1], block, scratch->dk,
                    attention->scoring.scale);
        write_block(attention, &attention->launch->out[2], block, scratch->dv,
                    attention->dropout.gain);
    }
}

static void run(const Task *task) {
    const Attention *attention = &task->job->attention;
    if (task->makes_dq) {
        memset(task->scratch->dq, 0,
               sizeof(float) *
                   (size_t)(dq_of(task, task->heads.end, task->queries.begin) - task->scratch->dq));
    }
    for (int64_t key = task->keys.begin; key < task->keys.end; key += KEYS) {
        run_keys(task, (Range){key, least(key + KEYS, task->keys.end)});
    }
    for (int64_t head = task->heads.begin; task->makes_dq && head < task->heads.end; head++) {
        write_block(attention, &attention->launch->out[0],
                    query_block(attention, task->span, task->queries, head),
                    dq_of(task, head, task->queries.begin), attention->scoring.scale);
    }
}

static Range group_of(const Attention *attention, int64_t task) {
    int64_t first = task * attention->group % attention->heads;
    return (Range){first, first + attention->group};
}

static void sweep_span(const void *argument, int64_t task, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    NppSpan span = attention->spans[task * attention->group / attention->heads];
    run(&(Task){job,
                span,
                group_of(attention, task),
                {0, span.queries},
                {0, span.keys},
                true,
                true,
                scratch});
}

static void sweep_keys(const void *argument, int64_t task, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        Range keys = block_in_part(span.first_key, span.keys,
                                   task * attention->group / attention->heads, KEYS);
        run(&(Task){
            job, span, group_of(attention, task), {0, span.queries}, keys, false, true, scratch});
    }
}

static void sweep_queries(const void *argument, int64_t task, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    int64_t head = task % attention->heads;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        Range queries =
            block_in_part(span.first_query, span.queries, task / attention->heads, 2L * QUERIES);
        if (queries.begin < queries.end) {
            Range keys = {first_visible(attention, span, queries.begin, KEYS),
                          visible_keys(attention, span, queries.end - 1, (Range){0, span.keys})};
            run(&(Task){job, span, {head, head + 1}, queries, keys, true, false, scratch});
        }
    }
}

static bool suits_one_sweep(const Attention *attention, int64_t threads) {
    double total = 0, largest = 0;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        if (span.queries * attention->group * attention->stride > DQ_FLOATS) {
            return false;
        }
        total += (double)span.queries * span.keys;
        largest = fmax(largest, (double)span.queries * span.keys);
    }
    int64_t kv_heads = attention->heads / attention->group;
    double even_share = total * (double)kv_heads / (double)threads;
    /* At worst a thread starts the largest task when the others are finishing. */
    return 5 * (even_share + largest * (double)(threads - 1) / (double)threads) <= 7 * even_share;
}

static void clear_unused_keys(const Attention *attention) {
    int64_t used = 0;
    for (int64_t i = 0; i < attention->span_count; i++) {
        used += attention->spans[i].keys;
    }
    for (const NppView *result = &attention->launch->out[1]; result <= &attention->launch->out[2];
         result++) {
        if (used < result->rows) {
            memset(result->data, 0, npp_matrix_bytes(result->dtype, result->rows, result->cols));
        }
    }
}

KERNEL(attention_back) {
    Job job = {attention_of(launch, &launch->in[1], &launch->in[6]), npp_matrix_of(&launch->in[0]),
               launch->in[5].data, launch->workspace};
    const Attention *attention = &job.attention;
    int64_t kv_heads = launch->attrs.kv_heads;
    clear_unused_keys(attention);
    npp_each_row(launch, cpu, &launch->in[0], offsets_row);
    if (suits_one_sweep(attention, npp_team_size(cpu->team))) {
        npp_team_run(cpu->team, sweep_span, &job, attention->span_count * kv_heads, 1);
        return;
    }
    npp_team_run(cpu->team, sweep_keys, &job, divide_up(launch->in[2].rows, KEYS) * kv_heads, 1);
    npp_team_run(cpu->team, sweep_queries, &job,
                 divide_up(launch->in[1].rows, 2L * QUERIES) * attention->heads, 1);
}
