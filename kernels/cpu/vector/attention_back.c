/* Attention's backward pass, which recomputes the weights block by block from `lse`.
 *
 * dk and dv are sums over queries and dq is a sum over keys. A task that takes one key head of a
 * whole span makes all three, in five products. For key heads that would leave threads idle that
 * way, or when a span is too long, one sweep over blocks of keys makes dk and dv and another over
 * blocks of queries makes dq, in seven. Both ways add in the same order. */
#include "attention.h"

enum {
    QUERIES = 8 * STRIP_ROWS,
    KEYS = 256,
    SWEPT_KEYS = 128, /* in a task of each of the two sweeps */
    SWEPT_QUERIES = 256,
    SCORE_STRIDE = KEYS + 16,
    SUM_FLOATS = 720 << 10,
    CACHED_FLOATS = 128 << 10, /* about as many sums as stay in a core's cache */
};

typedef struct {
    /* Of a strip: q k' and do v'. Each row of the latter gives way to its slopes, as cells. */
    float products[STRIP_ROWS * SCORE_STRIDE], gradients[STRIP_ROWS * SCORE_STRIDE];
    /* Of a meeting, as cells whose steps are queries: p, and d loss / d score. */
    Cell weights[QUERIES * SCORE_STRIDE], slopes[QUERIES * SCORE_STRIDE];
    Cell left[STRIP_ROWS * MAX_HEAD_SIZE];
    Cell keys[KEYS * MAX_HEAD_SIZE], values[KEYS * MAX_HEAD_SIZE],
        keys_across[KEYS * MAX_HEAD_SIZE];
    Cell rows_across[QUERIES * MAX_HEAD_SIZE];
    float sums[SUM_FLOATS]; /* dq [head of the task][query of the task], then dk and dv */
} Scratch;
_Static_assert(sizeof(Scratch) <= NPP_SCRATCH_BYTES, "too large");

typedef struct {
    Attention attention;
    Matrix d_o;
    const float *lse;
    float *offsets; /* [T, heads]: the dot product of do and o, less dlse */
    int64_t once;   /* how many key heads take one sweep; the rest take two */
} Job;

/* Some queries and keys of a span, for heads that share a key head. */
typedef struct {
    const Job *job;
    NppSpan span;
    Range heads, queries, keys;
    bool makes_dq, makes_dkv;
    bool is_part; /* of those heads, so dk and dv are kept for the whole span */
    Scratch *scratch;
} Task;

/* A block of one head's queries meeting a block of keys. */
typedef struct {
    const Task *task;
    int64_t head;
    Range queries, keys;
    Panels key_panels, value_panels, keys_across;
    float *dk, *dv;
} Meeting;

WORKSPACE(attention_back) {
    return sizeof(float) * (size_t)npp_view_count(&launch->in[5]);
}

/* `known` is as in vec_read_as. */
INLINE void offsets_row_as(NppDtype known, const NppLaunch *launch, int64_t row) {
    int64_t heads = launch->attrs.heads, size = launch->in[0].cols / heads;
    Cursor d_o = row_of(&launch->in[0], row), o = row_of(&launch->in[4], row);
    const float *dlse = launch->in[11].data;
    for (int64_t head = 0; head < heads; head++) {
        Vec sum = vec_zero();
        for (int64_t c = head * size, end = c + size; c < end; c += LANES) {
            sum = vec_fma(vec_read_as(known, d_o, c, end), vec_read_as(known, o, c, end), sum);
        }
        int64_t index = row * heads + head;
        ((float *)launch->workspace)[index] = vec_sum(sum) - (dlse ? dlse[index] : 0);
    }
}

static void offsets_row(const NppLaunch *launch, int64_t row) {
    const NppView *d_o = &launch->in[0], *o = &launch->in[4];
    if (d_o->dtype == NPP_BF16 && o->dtype == NPP_BF16 &&
        o->cols % ((int64_t)launch->attrs.heads * LANES) == 0) {
        offsets_row_as(NPP_BF16, launch, row);
    } else {
        offsets_row_as(ANY_DTYPE, launch, row);
    }
}

/* ---- From products to weights and slopes ---- */

/* One query's row of a strip. */
typedef struct {
    int64_t query, count; /* the count of keys is 0 in a row that only completes a pair */
    const float *products;
    float *gradients;
    float lse, offset;
} Row;

/* Of a pair of vectors of keys. */
typedef struct {
    Vec weights[2], slopes[2];
} Terms;

INLINE Row row_at(const Meeting *meeting, Range strip, int64_t query) {
    const Task *task = meeting->task;
    const Job *job = task->job;
    int64_t at = (query - strip.begin) * SCORE_STRIDE;
    Row row = {query, 0, task->scratch->products + at, task->scratch->gradients + at, 0, 0};
    if (query < strip.end) {
        int64_t index = (task->span.first_query + query) * job->attention.heads + meeting->head;
        row.count = visible_keys(&job->attention, task->span, query, meeting->keys);
        row.lse = job->lse[index];
        row.offset = job->offsets[index];
    }
    return row;
}

/* Where the scores are plain and nothing is dropped. Unless `is_edge`, every key is seen. */
INLINE Terms plain_terms(const Row *row, int64_t col, float scale, bool is_edge, bool paired) {
    Terms terms;
    UNROLLED for (int64_t i = 0; i < 2; i++, col += LANES) {
        Vec weights = weights_of(vec_load(row->products + col), scale, row->lse, paired);
        Vec slopes = weights * (vec_load(row->gradients + col) - row->offset);
        Ints seen = vec_lanes() < (int32_t)(row->count - col);
        terms.weights[i] = is_edge ? vec_select(seen, weights, vec_zero()) : weights;
        terms.slopes[i] = is_edge ? vec_select(seen, slopes, vec_zero()) : slopes;
    }
    return terms;
}

INLINE Terms any_terms(const Meeting *meeting, const Row *row, int64_t col, bool paired) {
    const Attention *attention = &meeting->task->job->attention;
    const NppScoring *scoring = &attention->scoring;
    NppSpan span = meeting->task->span;
    Terms terms = {0};
    Dropout dropout = attention->dropout;
    dropout.head = (uint32_t)meeting->head;
    Bits random = {0};
    if (dropout.keys && col < row->count) {
        random = vec_mix(
            dropout_counter(&dropout, span.first_query + row->query, meeting->keys.begin + col));
    }
    UNROLLED for (int i = 0; i < 2; i++, col += LANES) {
        if (col < row->count) {
            Vec bend;
            Vec scores = shaped_scores(scoring, span, vec_load(row->products + col), meeting->head,
                                       npp_place(scoring, span, (int32_t)row->query),
                                       (int32_t)(meeting->keys.begin + col), &bend);
            Vec weights = weights_of(scores, 1, row->lse, paired);
            Vec kept = vec_drop(vec_load(row->gradients + col), random, i, dropout.threshold);
            Vec slopes =
                weights * bend * vec_fma(kept, vec_splat(dropout.gain), vec_splat(-row->offset));
            weights = vec_drop(weights, random, i, dropout.threshold);
            terms.weights[i] = vec_first(weights, row->count - col, 0);
            terms.slopes[i] = vec_first(slopes, row->count - col, 0);
        }
    }
    return terms;
}

/* Writes a pair of vectors of two queries, as one step if paired and else as two. */
INLINE void write_steps(Cell *to, const Vec even[2], const Vec odd[2], bool paired) {
#if HAS_BF16
    if (paired) {
        Vec upper = pairs_round(even[0], even[1]), lower = pairs_round(odd[0], odd[1]);
        vec_store(to, pairs_zip(upper, lower, 0));
        vec_store(to + LANES, pairs_zip(upper, lower, 1));
        return;
    }
#endif
    (void)paired;
    UNROLLED for (int64_t i = 0; i < 2; i++) {
        vec_store(to + i * LANES, even[i]);
        vec_store(to + SCORE_STRIDE + i * LANES, odd[i]);
    }
}

INLINE void write_terms(Scratch *scratch, int64_t step, const Row rows[2], int64_t col, Terms even,
                        Terms odd, bool paired) {
    write_steps(scratch->weights + step * SCORE_STRIDE + col, even.weights, odd.weights, paired);
    write_steps(scratch->slopes + step * SCORE_STRIDE + col, even.slopes, odd.slopes, paired);
    if (paired) {
        vec_store(rows[0].gradients + col / 2, to_cells(even.slopes[0], even.slopes[1], true));
        vec_store(rows[1].gradients + col / 2, to_cells(odd.slopes[0], odd.slopes[1], true));
    }
}

/* Turns products into weights, and the gradients of weights into those of the scaled products. It
 * fills `padded` columns. */
INLINE void differentiate_strip(const Meeting *meeting, Range strip, int64_t padded, bool paired) {
    const Attention *attention = &meeting->task->job->attention;
    Scratch *scratch = meeting->task->scratch;
    bool is_plain = !attention->scoring.shaped && !attention->dropout.keys;
    float scale = attention->scoring.scale;
    for (int64_t query = strip.begin; query < strip.end; query += 2) {
        const Row rows[2] = {row_at(meeting, strip, query), row_at(meeting, strip, query + 1)};
        int64_t step = cells_for(query - meeting->queries.begin, paired), col = 0;
        int64_t shortest = least(rows[0].count, rows[1].count);
        int64_t longest = most(rows[0].count, rows[1].count);
        for (; is_plain && col + PAIRED_LANES <= shortest; col += PAIRED_LANES) {
            write_terms(scratch, step, rows, col, plain_terms(&rows[0], col, scale, false, paired),
                        plain_terms(&rows[1], col, scale, false, paired), paired);
        }
        for (; is_plain && col < longest; col += PAIRED_LANES) {
            write_terms(scratch, step, rows, col, plain_terms(&rows[0], col, scale, true, paired),
                        plain_terms(&rows[1], col, scale, true, paired), paired);
        }
        for (; col < longest; col += PAIRED_LANES) {
            write_terms(scratch, step, rows, col, any_terms(meeting, &rows[0], col, paired),
                        any_terms(meeting, &rows[1], col, paired), paired);
        }
        for (; col < padded; col += PAIRED_LANES) {
            write_terms(scratch, step, rows, col, (Terms){0}, (Terms){0}, paired);
        }
    }
}

/* ---- Products ---- */

static float *dq_of(const Task *task, int64_t head, int64_t query) {
    int64_t row = (head - task->heads.begin) * (task->queries.end - task->queries.begin) + query -
                  task->queries.begin;
    return task->scratch->sums + row * task->job->attention.stride;
}

/* Leaves the strip's weights and slopes in the scratch, `padded` wide, and adds to dq. */
static void meet_strip(const Meeting *meeting, Range strip, int64_t padded) {
    const Task *task = meeting->task;
    const Attention *attention = &task->job->attention;
    Scratch *scratch = task->scratch;
    bool paired = attention->paired;
    Block block = query_block(attention, task->span, strip, meeting->head);
    int64_t cols = visible_keys(attention, task->span, strip.end - 1, meeting->keys);
    Left left = npp_left_along(&attention->q, block, paired, scratch->left);
    multiply_block(attention, left, &meeting->key_panels, block.rows, cols, attention->size, false,
                   scratch->products, SCORE_STRIDE);
    look_to_next_strip(&attention->q, block);
    left = npp_left_along(&task->job->d_o, block, paired, scratch->left);
    multiply_block(attention, left, &meeting->value_panels, block.rows, cols, attention->size,
                   false, scratch->gradients, SCORE_STRIDE);
    if (HAS_BF16 && paired) {
        differentiate_strip(meeting, strip, padded, true);
        left = (Left){scratch->gradients, SCORE_STRIDE, 1};
    } else {
        differentiate_strip(meeting, strip, padded, false);
        int64_t row = strip.begin - meeting->queries.begin;
        left = (Left){scratch->slopes + row * SCORE_STRIDE, SCORE_STRIDE, 1};
    }
    look_to_next_strip(&task->job->d_o, block);
    if (task->makes_dq) {
        multiply_block(attention, left, &meeting->keys_across, block.rows, attention->size, cols,
                       true, dq_of(task, meeting->head, strip.begin), attention->stride);
    }
}

/* sums [keys, size] += factors' rows, leaving out the queries that come before each strip of keys.
 */
static void add_to_keys(const Meeting *meeting, const Cell *factors, const Matrix *rows,
                        int64_t cols, float *sums) {
    const Task *task = meeting->task;
    const Attention *attention = &task->job->attention;
    bool paired = attention->paired;
    Block block = query_block(attention, task->span, meeting->queries, meeting->head);
    Panels panels = npp_panels_across(rows, block, paired, task->scratch->rows_across);
    int64_t lag = meeting->keys.begin - meeting->queries.begin -
                  npp_last_seen(&attention->scoring, task->span);
    Left left = {factors, 1, SCORE_STRIDE};
    for (int64_t key = 0; key < cols; key += STRIP_ROWS) {
        int64_t unseen = most(0, lag + key);
        Extent extent = {.rows = least(STRIP_ROWS, cols - key),
                         .cols = attention->size,
                         .first_row = key,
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
        add_to_keys(meeting, task->scratch->weights, &job->d_o, cols, meeting->dv);
        add_to_keys(meeting, task->scratch->slopes, &job->attention.q, cols, meeting->dk);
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
    meeting.dk = task->makes_dq ? dq_of(task, task->heads.end, task->queries.begin) : scratch->sums;
    meeting.dk += task->is_part ? 2 * keys.begin * attention->stride : 0;
    meeting.dv = meeting.dk + block.rows * attention->stride;
    if (task->makes_dkv && task->heads.begin % attention->group == 0) {
        memset(meeting.dk, 0, 2 * sizeof(float) * (size_t)(block.rows * attention->stride));
    }
    Range seeing = {
        most(task->queries.begin, keys.begin - npp_last_seen(&attention->scoring, task->span)),
        least(task->queries.end, keys.end - npp_first_seen(&attention->scoring, task->span))};
    seeing.begin -= seeing.begin % 2; /* so that queries pair up alike in any block of keys */
    for (meeting.head = task->heads.begin; meeting.head < task->heads.end; meeting.head++) {
        for (int64_t query = seeing.begin; query < seeing.end; query += QUERIES) {
            meeting.queries = (Range){query, least(query + QUERIES, seeing.end)};
            meet(&meeting);
        }
    }
    if (task->makes_dkv && task->heads.end % attention->group == 0) {
        write_block(attention, &attention->launch->out[1], block, meeting.dk,
                    attention->scoring.scale);
        write_block(attention, &attention->launch->out[2], block, meeting.dv,
                    attention->dropout.gain);
    }
}

static void run(const Task *task) {
    const Attention *attention = &task->job->attention;
    if (task->makes_dq) {
        float *dq = task->scratch->sums;
        memset(dq, 0,
               sizeof(float) * (size_t)(dq_of(task, task->heads.end, task->queries.begin) - dq));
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

/* ---- Dividing the work ---- */

static Range group_of(const Attention *attention, int64_t kv_head) {
    return (Range){kv_head * attention->group, (kv_head + 1) * attention->group};
}

/* The sums that one sweep keeps, with the heads of a group together or one after another. */
static int64_t sweep_floats(const Attention *attention, NppSpan span, bool is_together) {
    return attention->stride * (is_together ? attention->group * span.queries + 2L * KEYS
                                            : span.queries + 2L * span.keys);
}

static bool sweeps_together(const Attention *attention, NppSpan span) {
    return sweep_floats(attention, span, true) <=
           most(CACHED_FLOATS, sweep_floats(attention, span, false));
}

static void sweep_span(const void *argument, int64_t index, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    NppSpan span = attention->spans[index / job->once];
    Range heads = group_of(attention, index % job->once);
    Task task = {job, span, heads, {0, span.queries}, {0, span.keys}, true, true, false, scratch};
    if (sweeps_together(attention, span)) {
        run(&task);
        return;
    }
    task.is_part = true;
    for (int64_t head = heads.begin; head < heads.end; head++) {
        task.heads = (Range){head, head + 1};
        run(&task);
    }
}

static void sweep_keys(const Job *job, int64_t kv_head, int64_t part, Scratch *scratch) {
    const Attention *attention = &job->attention;
    Range heads = group_of(attention, kv_head);
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        Range keys = block_in_part(span.first_key, span.keys, part, SWEPT_KEYS);
        run(&(Task){job, span, heads, {0, span.queries}, keys, false, true, false, scratch});
    }
}

static void sweep_queries(const Job *job, int64_t head, int64_t part, Scratch *scratch) {
    const Attention *attention = &job->attention;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        Range queries = block_in_part(span.first_query, span.queries, part, SWEPT_QUERIES);
        if (queries.begin < queries.end) {
            Range keys = {first_visible(attention, span, queries.begin, SWEPT_KEYS),
                          visible_keys(attention, span, queries.end - 1, (Range){0, span.keys})};
            run(&(Task){job, span, {head, head + 1}, queries, keys, true, false, false, scratch});
        }
    }
}

static int64_t key_parts(const Attention *attention) {
    return divide_up(attention->launch->in[2].rows, SWEPT_KEYS);
}

/* Of one key head that takes two sweeps. */
static int64_t sweep_tasks(const Attention *attention) {
    return key_parts(attention) +
           divide_up(attention->launch->in[1].rows, SWEPT_QUERIES) * attention->group;
}

static void sweep_twice(const void *argument, int64_t index, int64_t end, void *scratch) {
    (void)end;
    const Job *job = argument;
    const Attention *attention = &job->attention;
    int64_t kv_head = job->once + index / sweep_tasks(attention);
    int64_t task = index % sweep_tasks(attention), group = attention->group;
    if (task < key_parts(attention)) {
        sweep_keys(job, kv_head, task, scratch);
    } else {
        task -= key_parts(attention);
        sweep_queries(job, kv_head * group + task % group, task / group, scratch);
    }
}

/* The count of key heads in one sweep with which the team finishes soonest. */
static int64_t choose_once(const Attention *attention, int64_t threads) {
    double total = 0, largest = 0;
    for (int64_t i = 0; i < attention->span_count; i++) {
        NppSpan span = attention->spans[i];
        if (sweep_floats(attention, span, sweeps_together(attention, span)) > SUM_FLOATS) {
            return 0;
        }
        total += (double)span.queries * span.keys;
        largest = fmax(largest, (double)span.queries * span.keys);
    }
    int64_t kv_heads = attention->heads / attention->group, best = 0;
    double share = total / (double)threads, soonest = INFINITY;
    for (int64_t once = 0; once <= kv_heads; once++) {
        /* At worst every task is the largest, or that one starts as the others are finishing. */
        double sweep = fmin((double)divide_up(once * attention->span_count, threads) * largest,
                            (double)once * share + largest - largest / (double)threads);
        double time = 5 * sweep + 7 * (double)(kv_heads - once) * share;
        if (time <= soonest) {
            soonest = time;
            best = once;
        }
    }
    return best;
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
               launch->in[5].data, launch->workspace, 0};
    const Attention *attention = &job.attention;
    int64_t kv_heads = launch->attrs.kv_heads;
    clear_unused_keys(attention);
    npp_each_row(launch, cpu, &launch->in[0], offsets_row);
    job.once = choose_once(attention, npp_team_size(cpu->team));
    npp_team_run(cpu->team, sweep_span, &job, attention->span_count * job.once, 1);
    npp_team_run(cpu->team, sweep_twice, &job, (kv_heads - job.once) * sweep_tasks(attention), 1);
}
