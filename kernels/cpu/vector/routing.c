/* What sends tokens to experts: ranks, the sorted list of choices, and noise. */
#include "groups.h"
#include "launch.h"
#include "random.h"

INLINE Vec counted(Vec count, Ints beaten) {
    return count - vec_from_ints(beaten);
}

static void rank_in_row(const NppLaunch *launch, int64_t row) {
    int64_t cols = launch->in[0].cols;
    Cursor x = row_of(&launch->in[0], row), y = row_of(&launch->out[0], row);
    for (int64_t c = 0; c < cols; c += LANES) {
        Vec own = vec_read(x, c, cols), count = vec_zero();
        Ints places = vec_lanes() + (int32_t)c;
        for (int32_t i = 0; i < cols; i++) {
            Vec other = vec_splat(((const float *)x.data)[i]);
            count = counted(count, (other > own) | ((other == own) & (places > i)));
        }
        vec_write(y, c, cols, count);
    }
}

static void rank_in_span(const NppLaunch *launch, int64_t row) {
    const NppView *x = &launch->in[0], *spans = &launch->in[1];
    NppRows span = npp_span_rows(spans->data, spans->rows, row, x->rows);
    for (int64_t c = 0; c < x->cols; c += LANES) {
        Vec own = vec_read(row_of(x, row), c, x->cols), count = vec_zero();
        for (int64_t i = span.first; i < span.end; i++) {
            /* Lanes past the row's end are never written, so they may come from the next row. */
            int64_t left = (x->rows - i) * x->cols;
            Vec other = vec_read(row_of(x, i), c, left);
            count = counted(count, i < row ? other >= own : other > own);
        }
        vec_write(row_of(&launch->out[0], row), c, x->cols, count);
    }
}

KERNEL(rank) {
    const NppView *x = &launch->in[0], *spans = &launch->in[1];
    NppView work = {.rows = x->rows, .cols = x->cols};
    work.cols *= spans->present ? divide_up(x->rows, most(spans->rows, 1)) : x->cols;
    npp_each_row(launch, cpu, &work, spans->present ? rank_in_span : rank_in_row);
}

KERNEL(dispatch) {
    (void)cpu;
    const NppView *x = &launch->in[0];
    const float *chosen = x->data;
    const uint32_t *keys = launch->in[1].data;
    int32_t *rows = launch->out[0].data, *cells = launch->out[1].data;
    int32_t *starts = launch->out[2].data;
    uint32_t *listed_keys = launch->out[3].data;
    int64_t room = npp_view_count(&launch->out[0]), count = 0;
    for (int64_t e = 0; e < x->cols; e++) {
        starts[e] = (int32_t)count;
        for (int64_t t = 0; t < x->rows && count < room; t++) {
            if (chosen[t * x->cols + e] == 0) {
                continue;
            }
            if (keys) {
                listed_keys[count] = npp_expert_key(keys[t], (uint32_t)e);
            }
            rows[count] = (int32_t)t;
            cells[count++] = (int32_t)(t * x->cols + e);
        }
    }
    starts[x->cols] = (int32_t)count;
    for (; count < room; count++) {
        rows[count] = cells[count] = -1;
        if (launch->out[3].present) {
            listed_keys[count] = UINT32_MAX;
        }
    }
}

static void noise_row(const NppLaunch *launch, int64_t row) {
    const NppView *y = &launch->out[0];
    uint32_t key = (uint32_t)int_at(&launch->in[0], row);
    uint32_t stream = npp_dropout_stream(key, launch->attrs.salt, 0);
    float *values = (float *)y->data + row * y->cols;
    for (int64_t c = 0; c < y->cols; c++) {
        values[c] = npp_noise(stream, (uint32_t)c);
    }
}

KERNEL(noise) {
    npp_each_row(launch, cpu, &launch->out[0], noise_row);
}
