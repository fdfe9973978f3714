/* Where the windows of the ops on grids lie, for every back end. ops.h describes those ops. */
#ifndef NPP_WINDOWS_H
#define NPP_WINDOWS_H

#include "ops.h"

/* A row of the operand `grids`. */
typedef struct {
    int32_t first, height, width;                       /* of its points */
    int32_t first_window, windows_down, windows_across; /* likewise */
    int32_t top, left;                                  /* padding */
} NppGrid;

enum { NPP_GRID_FIELDS = 8 };

/* A point or a window: its grid, and its place there. */
typedef struct {
    NppGrid grid;
    int32_t y, x;
} NppSpot;

NPP_INLINE NppSpot npp_spot_of(const void *data, int64_t count, int64_t row, bool is_window) {
    const NppGrid *grids = (const NppGrid *)data;
    int64_t low = 0, high = count - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if ((is_window ? grids[middle].first_window : grids[middle].first) <= row) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    NppSpot spot;
    spot.grid = grids[low];
    int32_t index = (int32_t)row - (is_window ? spot.grid.first_window : spot.grid.first);
    int32_t width = is_window ? spot.grid.windows_across : spot.grid.width;
    spot.y = index / width;
    spot.x = index % width;
    return spot;
}

/* The point, counted within its grid, that a window has at (down, across); -1 for padding. */
NPP_INLINE int32_t npp_window_point(const NppAttrs *attrs, const NppSpot *window, int32_t down,
                                    int32_t across) {
    const NppGrid *grid = &window->grid;
    int32_t y = window->y * attrs->stride[0] + down * attrs->dilation[0] - grid->top;
    int32_t x = window->x * attrs->stride[1] + across * attrs->dilation[1] - grid->left;
    return y >= 0 && y < grid->height && x >= 0 && x < grid->width ? y * grid->width + x : -1;
}

/* Along one axis (0 is down), the window that has a point at this tap; -1 if there is none. */
NPP_INLINE int32_t npp_point_window(const NppAttrs *attrs, const NppSpot *point, int axis,
                                    int32_t tap) {
    const NppGrid *grid = &point->grid;
    int32_t start =
        (axis ? point->x + grid->left : point->y + grid->top) - tap * attrs->dilation[axis];
    int32_t window = start / attrs->stride[axis];
    return start >= 0 && window * attrs->stride[axis] == start &&
                   window < (axis ? grid->windows_across : grid->windows_down)
               ? window
               : -1;
}

NPP_INLINE int64_t npp_window_row(const NppSpot *window) {
    return window->grid.first_window + (int64_t)window->y * window->grid.windows_across + window->x;
}

/* How far apart the channels of a point lie. */
NPP_INLINE int64_t npp_channel_step(const NppAttrs *attrs, const NppGrid *grid) {
    return attrs->planar ? (int64_t)grid->height * grid->width : 1;
}

/* The element that is a point's first channel. */
NPP_INLINE int64_t npp_point_element(const NppAttrs *attrs, const NppGrid *grid, int32_t point,
                                     int64_t channels) {
    return grid->first * channels + (attrs->planar ? point : point * channels);
}

#endif
