/* Ops that move values: casts, transposes, and the choosing of rows and columns. */
#include "launch.h"
#include "matrix.h"

static const Cursor absent = {NULL, NPP_F32};

/* to = from + addend, where an absent operand is zero. */
static void copy_sum(Cursor to, Cursor from, Cursor addend, int64_t count) {
    if (!from.data) {
        from = addend;
        addend = absent;
    }
    size_t bytes = (size_t)(count * element_bytes(to.dtype));
    if (count == 0 || (from.data == to.data && !addend.data)) {
        return;
    }
    if (!from.data) {
        memset(to.data, 0, bytes);
    } else if (addend.data) {
        for (int64_t i = 0; i < count; i += LANES) {
            vec_write(to, i, count, vec_read(from, i, count) + vec_read(addend, i, count));
        }
    } else if (from.dtype == to.dtype) {
        memcpy(to.data, from.data, bytes);
    } else {
        int64_t i = 0;
        for (; from.dtype == NPP_F32 && i + PAIRED_LANES <= count; i += PAIRED_LANES) {
            vec_write_two(to, i, vec_read_whole(from, i), vec_read_whole(from, i + LANES));
        }
        for (; i < count; i += LANES) {
            vec_write(to, i, count, vec_read(from, i, count));
        }
    }
}

static void cast_span(const NppLaunch *launch, int64_t begin, int64_t end) {
    copy_sum(element_of(&launch->out[0], 0, begin), element_of(&launch->in[0], 0, begin), absent,
             end - begin);
}

static void repeat_row(const NppLaunch *launch, int64_t row) {
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    Cursor from = row_of(x, x->rows == 1 ? 0 : row), to = row_of(y, row);
    if (x->cols == y->cols) {
        copy_sum(to, from, absent, y->cols);
        return;
    }
    Vec value = vec_splat(scalar_read(from, 0));
    for (int64_t c = 0; c < y->cols; c += LANES) {
        vec_write(to, c, y->cols, value);
    }
}

static void dequantize_row(const NppLaunch *launch, int64_t row) {
    enum { PART = 1024 };
    _Alignas(Vec) float values[PART];
    Matrix x = npp_matrix_of(&launch->in[0]);
    for (int64_t col = 0; col < x.stride; col += PART) {
        int64_t count = least(PART, x.stride - col);
        npp_matrix_read(&x, (Block){row, col, 1, count}, false, values, PART);
        copy_sum(element_of(&launch->out[0], row, col), cursor_at(values, NPP_F32, 0), absent,
                 count);
    }
}

KERNEL(cast) {
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    if (npp_dtype_is_quantized(x->dtype)) {
        npp_each_row(launch, cpu, y, dequantize_row);
    } else if (npp_view_count(x) == npp_view_count(y)) {
        npp_each_span(launch, cpu, y, cast_span);
    } else {
        npp_each_row(launch, cpu, y, repeat_row);
    }
}

/* Makes rows [begin, end) of y. Bits are moved, never converted. */
static void transpose_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    const NppLaunch *launch = job;
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    bool is_wide = element_bytes(x->dtype) == 4;
    for (int64_t r = 0; r < x->rows; r += LANES) {
        for (int64_t c = begin; c < end; c += LANES) {
            int64_t rows = least(LANES, x->rows - r), cols = least(LANES, end - c);
            if (rows < LANES || cols < LANES) {
                for (int64_t i = 0; i < rows * cols; i++) {
                    memcpy(element_of(y, c + i / rows, r + i % rows).data,
                           element_of(x, r + i % rows, c + i / rows).data, is_wide ? 4 : 2);
                }
                continue;
            }
            Vec square[LANES];
            for (int i = 0; i < LANES; i++) {
                const char *from = element_of(x, r + i, c).data;
                square[i] = is_wide ? vec_load(from) : (Vec)vec_from_u16(from);
            }
            vec_transpose(square);
            for (int i = 0; i < LANES; i++) {
                if (is_wide) {
                    vec_store(element_of(y, c + i, r).data, square[i]);
                } else {
                    vec_to_u16(element_of(y, c + i, r).data, (Bits)square[i]);
                }
            }
        }
    }
}

KERNEL(transpose) {
    const NppView *y = &launch->out[0];
    npp_team_run(cpu->team, transpose_rows, launch, y->rows, round_up(rows_per_task(y->cols), 32));
}

static void columns_row(const NppLaunch *launch, int64_t row) {
    const NppView *y = &launch->out[0];
    copy_sum(row_of(y, row), element_of(&launch->in[0], row, launch->attrs.offset), absent,
             y->cols);
}

KERNEL(columns) {
    npp_each_row(launch, cpu, &launch->out[0], columns_row);
}

static void columns_back_row(const NppLaunch *launch, int64_t row) {
    const NppView *dy = &launch->in[0], *addend = &launch->in[1], *dx = &launch->out[0];
    int64_t first = launch->attrs.offset, end = first + dy->cols;
    copy_sum(row_of(dx, row), absent, optional_at(addend, row, 0), first);
    copy_sum(element_of(dx, row, first), row_of(dy, row), optional_at(addend, row, first),
             dy->cols);
    copy_sum(element_of(dx, row, end), absent, optional_at(addend, row, end), dx->cols - end);
}

KERNEL(columns_back) {
    npp_each_row(launch, cpu, &launch->out[0], columns_back_row);
}

static bool has_row(const NppView *view, int64_t row) {
    return row >= 0 && row < view->rows;
}

static void gather_row(const NppLaunch *launch, int64_t row) {
    const NppView *table = &launch->in[0], *y = &launch->out[0];
    int32_t index = int_at(&launch->in[1], row);
    copy_sum(row_of(y, row), has_row(table, index) ? row_of(table, index) : absent,
             optional_at(&launch->in[2], row, 0), y->cols);
}

KERNEL(gather) {
    npp_each_row(launch, cpu, &launch->out[0], gather_row);
}

static void scatter_row(const NppLaunch *launch, int64_t row) {
    const NppView *y = &launch->out[0];
    int32_t index = int_at(&launch->in[1], row);
    if (has_row(y, index)) {
        copy_sum(row_of(y, index), row_of(&launch->in[0], row), absent, y->cols);
    }
}

KERNEL(scatter) {
    npp_each_row(launch, cpu, &launch->in[0], scatter_row);
}

/* The workspace lists the rows of x that go to each row of y: the first for each row of y, then the
 * next for each row of x, with -1 to end. */
WORKSPACE(scatter_add) {
    return sizeof(int32_t) * (size_t)(launch->out[0].rows + launch->in[0].rows);
}

static void scatter_add_row(const NppLaunch *launch, int64_t row) {
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    const int32_t *first = launch->workspace, *next = first + y->rows;
    Cursor to = row_of(y, row), addend = optional_at(&launch->in[2], row, 0);
    if (first[row] < 0) {
        copy_sum(to, absent, addend, y->cols);
        return;
    }
    for (int64_t c = 0; c < y->cols; c += LANES) {
        Vec sum = vec_zero();
        for (int32_t i = first[row]; i >= 0; i = next[i]) {
            sum += vec_read(row_of(x, i), c, y->cols);
        }
        vec_write(to, c, y->cols, sum + vec_read_or(ANY_DTYPE, addend, c, y->cols, 0));
    }
}

KERNEL(scatter_add) {
    const NppView *y = &launch->out[0];
    if (y->rows == 0) {
        return;
    }
    int32_t *first = launch->workspace, *next = first + y->rows;
    memset(first, -1, sizeof(int32_t) * (size_t)y->rows);
    for (int64_t i = launch->in[0].rows - 1; i >= 0; i--) {
        int32_t index = int_at(&launch->in[1], i);
        if (has_row(y, index)) {
            next[i] = first[index];
            first[index] = (int32_t)i;
        }
    }
    npp_each_row(launch, cpu, y, scatter_add_row);
}
