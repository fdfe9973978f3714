/* Sums and maxima. The order of a sum depends on its shape alone, never on the number of threads.
 */
#include "launch.h"
#include "matrix.h"

enum { MAX_PARTS = 256, RUN = 1024, SUM_COLS = 256 };

/* Runs are short so that rounding errors do not pile up in f32. */
static double sum_span(Cursor x, int64_t begin, int64_t end, bool squares) {
    double total = 0;
    for (; begin < end; begin += RUN) {
        Vec sum = vec_zero();
        for (int64_t i = begin; i < least(begin + RUN, end); i += LANES) {
            Vec value = vec_read(x, i, end);
            sum += squares ? value * value : value;
        }
        total += vec_sum(sum);
    }
    return total;
}

static void write_sum(const NppLaunch *launch, int64_t row, double sum) {
    Cursor addend = optional_at(&launch->in[1], row, 0);
    scalar_write(row_of(&launch->out[0], row), 0,
                 (float)(sum + (addend.data ? scalar_read(addend, 0) : 0)));
}

typedef struct {
    const NppLaunch *launch;
    int64_t part_size;
    double *parts;
} Total;

static void sum_part(const void *job, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    const Total *total = job;
    total->parts[begin / total->part_size] = sum_span(row_of(&total->launch->in[0], 0), begin, end,
                                                      total->launch->op == NPP_OP_SUM_SQUARES);
}

static void sum_everything(const NppLaunch *launch, NppCpu *cpu) {
    double parts[MAX_PARTS] = {0}, sum = 0;
    int64_t count = npp_view_count(&launch->in[0]);
    Total total = {launch, round_up(1 + count / MAX_PARTS, TASK_ELEMENTS), parts};
    npp_team_run(cpu->team, sum_part, &total, count, total.part_size);
    for (int i = 0; i < MAX_PARTS; i++) {
        sum += parts[i];
    }
    write_sum(launch, 0, sum);
}

static void sum_row(const NppLaunch *launch, int64_t row) {
    write_sum(launch, row, sum_span(row_of(&launch->in[0], row), 0, launch->in[0].cols, false));
}

static void sum_columns(const void *job, int64_t begin, int64_t end, void *scratch) {
    const NppLaunch *launch = job;
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    int64_t summed = y->rows == 1 ? x->rows : 1, count = end - begin;
    float *sums = scratch;
    for (int64_t row = 0; row < y->rows; row++) {
        memset(sums, 0, sizeof(float) * SUM_COLS);
        for (int64_t r = row; r < row + summed; r++) {
            for (int64_t c = 0; c < count; c += LANES) {
                vec_store(sums + c,
                          vec_load(sums + c) + vec_read(element_of(x, r, begin), c, count));
            }
        }
        Cursor addend = optional_at(&launch->in[1], row, begin);
        for (int64_t c = 0; c < count; c += LANES) {
            vec_write(element_of(y, row, begin), c, count,
                      vec_load(sums + c) + vec_read_or(ANY_DTYPE, addend, c, count, 0));
        }
    }
}

KERNEL(sum) {
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    if (npp_view_count(y) == 1) {
        sum_everything(launch, cpu);
    } else if (y->cols == 1) {
        npp_each_row(launch, cpu, x, sum_row);
    } else {
        npp_team_run(cpu->team, sum_columns, launch, y->cols, SUM_COLS);
    }
}

KERNEL(sum_squares) {
    sum_everything(launch, cpu);
}

static void square_row(const NppLaunch *launch, int64_t row) {
    _Alignas(Vec) float values[RUN];
    const NppView *w = &launch->in[0];
    Matrix matrix = npp_matrix_of(w);
    double total = 0;
    for (int64_t col = 0; col < w->cols; col += RUN) {
        int64_t count = least(RUN, w->cols - col);
        npp_matrix_read(&matrix, (Block){row, col, 1, count}, false, values, RUN);
        total += sum_span(cursor_at(values, NPP_F32, 0), 0, count, true);
    }
    ((float *)launch->out[0].data)[row] = (float)total;
}

KERNEL(row_squares) {
    npp_each_row(launch, cpu, &launch->in[0], square_row);
}

/* Each lane keeps its first maximum. A NaN is never the maximum. */
static void argmax_row(const NppLaunch *launch, int64_t row) {
    int64_t cols = launch->in[0].cols;
    Cursor x = row_of(&launch->in[0], row);
    Vec best = vec_splat(-INFINITY);
    Ints where = {0};
    for (int64_t c = 0; c < cols; c += LANES) {
        Vec value = vec_first(vec_read(x, c, cols), cols - c, -INFINITY);
        where = (Ints)vec_select(value > best, (Vec)(vec_lanes() + (int32_t)c), (Vec)where);
        best = vec_max(value, best);
    }
    int lane = 0;
    for (int i = 1; i < LANES; i++) {
        if (best[i] > best[lane] || (best[i] == best[lane] && where[i] < where[lane])) {
            lane = i;
        }
    }
    ((int32_t *)launch->out[0].data)[row] = where[lane];
}

/* A luck's exponent bounds what it adds, and that rules out nearly all with no logarithm. */
static void draw_row(const NppLaunch *launch, int64_t row) {
    const uint32_t *key = (const uint32_t *)launch->in[1].data + 2 * row;
    int64_t cols = launch->in[0].cols, winner = 0;
    Cursor x = row_of(&launch->in[0], row);
    float best = -INFINITY;
    for (int64_t c = 0; c < cols; c += LANES) {
        Vec value = vec_read(x, c, cols) * launch->attrs.scale;
        Bits luck = vec_mix(vec_mix(((Bits)vec_lanes() + (uint32_t)c) ^ key[0]) + key[1]);
        Ints exponent = ((Ints)vec_from_ints((Ints)(luck >> 1 | 1)) >> 23) - 127;
        Vec bound = value + vec_from_ints(34 - exponent) * (float)M_LN2;
        if (vec_greatest(vec_select(bound >= best, vec_splat(1), vec_zero())) == 0) {
            continue;
        }
        for (int i = 0; i < least(LANES, cols - c); i++) {
            float own = bound[i] >= best ? value[i] + npp_gumbel(luck[i]) : -INFINITY;
            if (own > best) {
                best = own;
                winner = c + i;
            }
        }
    }
    ((int32_t *)launch->out[0].data)[row] = (int32_t)winner;
}

KERNEL(argmax) {
    npp_each_row(launch, cpu, &launch->in[0], launch->in[1].present ? draw_row : argmax_row);
}
