/* Runs of rows, as every back end finds them. Whatever the data say, they lie within the matrix. */
#ifndef NPP_GROUPS_H
#define NPP_GROUPS_H

#include "dtype.h"

typedef struct {
    int64_t first, end;
} NppRows;

NPP_INLINE NppRows npp_rows_within(int64_t first, int64_t end, int64_t rows) {
    first = first < 0 ? 0 : first > rows ? rows : first;
    NppRows within = {first, end < first ? first : end > rows ? rows : end};
    return within;
}

/* The rows of `count` groups, of which starts[0] is the first's. */
NPP_INLINE NppRows npp_group_rows(const int32_t *starts, int64_t count, int64_t rows) {
    return npp_rows_within(starts[0], starts[count], rows);
}

/* The queries of the span that holds `row`, of `count` as attention takes them. */
NPP_INLINE NppRows npp_span_rows(const int32_t *spans, int64_t count, int64_t row, int64_t rows) {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
        int64_t middle = (low + high) / 2;
        if (spans[4 * middle] <= row) {
            low = middle;
        } else {
            high = middle;
        }
    }
    int64_t first = count ? spans[4 * low] : 0;
    return npp_rows_within(first, count ? first + spans[4 * low + 1] : 0, rows);
}

#endif
