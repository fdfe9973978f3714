/* Ops on the windows of grids: the two halves of a convolution that are no product, and pooling. */
#include "launch.h"
#include "windows.h"

static NppSpot spot_of(const NppView *grids, int64_t row, bool is_window) {
    return npp_spot_of(grids->data, grids->rows, row, is_window);
}

/* Moves the bits of `count` elements, whose steps are in elements. With no `from`, they are 0. */
INLINE void move_bits(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                      int64_t size) {
    static const char zero[sizeof(float)];
    from_step = from ? from_step : 0;
    from = from ? from : zero;
    for (int64_t i = 0; i < count; i++) {
        memcpy(to + i * to_step * size, from + i * from_step * size, (size_t)size);
    }
}

INLINE void move(Cursor to, int64_t to_step, const char *from, int64_t from_step, int64_t count) {
    if (from && to_step == 1 && from_step == 1) {
        memcpy(to.data, from, (size_t)(count * element_bytes(to.dtype)));
    } else if (to.dtype == NPP_F32) {
        move_bits(to.data, to_step, from, from_step, count, 4);
    } else {
        move_bits(to.data, to_step, from, from_step, count, 2);
    }
}

static void unfold_row(const NppLaunch *launch, int64_t row) {
    const NppAttrs *attrs = &launch->attrs;
    const NppView *x = &launch->in[0], *y = &launch->out[0];
    NppSpot window = spot_of(&launch->in[1], row, true);
    int64_t taps = y->cols / x->cols, step = npp_channel_step(attrs, &window.grid), tap = 0;
    for (int32_t down = 0; down < attrs->kernel[0]; down++) {
        for (int32_t across = 0; across < attrs->kernel[1]; across++) {
            int32_t point = npp_window_point(attrs, &window, down, across);
            const char *from =
                point < 0
                    ? NULL
                    : element_of(x, 0, npp_point_element(attrs, &window.grid, point, x->cols)).data;
            move(element_of(y, row, tap++), taps, from, step, x->cols);
        }
    }
}

KERNEL(unfold) {
    npp_each_row(launch, cpu, &launch->out[0], unfold_row);
}

enum { PART = 512 }; /* channels that are summed at once */

/* What one window adds to `count` channels of a point, from `first` on. */
typedef void Share(const NppLaunch *launch, const NppSpot *window, int32_t tap, int64_t first,
                   int64_t count, float *sums);

/* Makes a row of the result from the shares of all the windows that hold its point. */
INLINE void collect(const NppLaunch *launch, const NppView *grids, int64_t row, Share *share) {
    const NppAttrs *attrs = &launch->attrs;
    const NppView *result = &launch->out[0];
    NppSpot point = spot_of(grids, row, false), window = point;
    int64_t step = npp_channel_step(attrs, &point.grid);
    int64_t start =
        npp_point_element(attrs, &point.grid, (int32_t)row - point.grid.first, result->cols);
    for (int64_t first = 0; first < result->cols; first += PART) {
        int64_t count = least(PART, result->cols - first);
        _Alignas(Vec) float sums[PART], rounded[PART];
        memset(sums, 0, sizeof(float) * (size_t)round_up(count, LANES));
        for (int32_t down = 0; down < attrs->kernel[0]; down++) {
            window.y = npp_point_window(attrs, &point, 0, down);
            for (int32_t across = 0; window.y >= 0 && across < attrs->kernel[1]; across++) {
                window.x = npp_point_window(attrs, &point, 1, across);
                if (window.x >= 0) {
                    share(launch, &window, down * attrs->kernel[1] + across, first, count, sums);
                }
            }
        }
        for (int64_t c = 0; c < count; c += LANES) {
            vec_write_whole(cursor_at(rounded, result->dtype, 0), c, vec_load(sums + c));
        }
        move(element_of(result, 0, start + first * step), step, (const char *)rounded, 1, count);
    }
}

static void fold_share(const NppLaunch *launch, const NppSpot *window, int32_t tap, int64_t first,
                       int64_t count, float *sums) {
    const NppView *y = &launch->in[0];
    int64_t taps = y->cols / launch->out[0].cols;
    _Alignas(Vec) float bits[PART];
    Cursor dense = cursor_at(bits, y->dtype, 0);
    move(dense, 1, element_of(y, npp_window_row(window), first * taps + tap).data, taps, count);
    for (int64_t c = 0; c < count; c += LANES) {
        vec_store(sums + c, vec_load(sums + c) + vec_read(dense, c, count));
    }
}

static void fold_row(const NppLaunch *launch, int64_t row) {
    collect(launch, &launch->in[1], row, fold_share);
}

KERNEL(fold) {
    npp_each_row(launch, cpu, &launch->out[0], fold_row);
}

/* Pools some channels of a window. `winners` gets the first tap that has each maximum. */
INLINE Vec pool_window(const NppAttrs *attrs, const NppView *x, const NppSpot *window, int64_t col,
                       Vec *winners) {
    bool is_sum = attrs->function == NPP_ADD;
    Vec pooled = vec_splat(is_sum ? 0 : -INFINITY);
    *winners = vec_zero();
    for (int32_t down = 0; down < attrs->kernel[0]; down++) {
        for (int32_t across = 0; across < attrs->kernel[1]; across++) {
            int32_t point = npp_window_point(attrs, window, down, across);
            Vec values = point < 0 ? vec_splat(attrs->shift)
                                   : vec_read(row_of(x, window->grid.first + point), col, x->cols);
            Ints wins = (values > pooled) | vec_is_nan(values);
            *winners =
                vec_select(wins, vec_splat((float)(down * attrs->kernel[1] + across)), *winners);
            pooled = is_sum ? pooled + values : vec_select(wins, values, pooled);
        }
    }
    return pooled;
}

static void pool_row(const NppLaunch *launch, int64_t row) {
    const NppView *x = &launch->in[0];
    NppSpot window = spot_of(&launch->in[1], row, true);
    for (int64_t c = 0; c < x->cols; c += LANES) {
        Vec winners, pooled = pool_window(&launch->attrs, x, &window, c, &winners);
        vec_write(row_of(&launch->out[0], row), c, x->cols, pooled * launch->attrs.scale);
    }
}

KERNEL(pool) {
    npp_each_row(launch, cpu, &launch->out[0], pool_row);
}

static void pool_share(const NppLaunch *launch, const NppSpot *window, int32_t tap, int64_t first,
                       int64_t count, float *sums) {
    const NppView *dy = &launch->in[0];
    for (int64_t c = 0; c < count; c += LANES) {
        Vec share = vec_read(row_of(dy, npp_window_row(window)), first + c, dy->cols), winners;
        if (launch->attrs.function == NPP_MAXIMUM) {
            pool_window(&launch->attrs, &launch->in[1], window, first + c, &winners);
            share = vec_select(winners == (float)tap, share, vec_zero());
        }
        vec_store(sums + c, vec_load(sums + c) + share * launch->attrs.scale);
    }
}

static void pool_back_row(const NppLaunch *launch, int64_t row) {
    collect(launch, &launch->in[2], row, pool_share);
}

KERNEL(pool_back) {
    npp_each_row(launch, cpu, &launch->out[0], pool_back_row);
}
