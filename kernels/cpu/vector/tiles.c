/* The register tiles that do nearly all of a step's arithmetic. */
#include "tiles.h"

/* With 32 registers, a tile of one or two vectors can be twice as tall, which it needs to be to
 * hide the latency of its sums. */
enum { TALL_VECTORS = TILE_VECTORS / 2 };

/* A tile this deep lasts long enough for its addend to arrive from memory. */
enum { LONG_STEPS = 64 };

typedef struct {
    const Left *left;
    const Panels *panels;
    const Extent *extent;
    float *c;
    int64_t stride;
} Job;

/* A tile's place in the extent, and its size, which is a constant wherever it is used. */
typedef struct {
    int64_t row, col;
    int rows, vectors;
    bool paired;
} Tile;

typedef Vec Sums[STRIP_ROWS][TILE_VECTORS];

#define EACH_ROW(tile) UNROLLED for (int64_t r = 0; r < (tile).rows; r++)
#define EACH_VECTOR(tile) UNROLLED for (int64_t v = 0; v < (tile).vectors; v++)

INLINE Vec multiply_add(Vec a, Vec b, Vec sum, bool paired) {
#if HAS_BF16
    if (paired) {
        return pairs_dot(a, b, sum);
    }
#endif
    (void)paired;
    return vec_fma(a, b, sum);
}

INLINE void add_steps(Sums sums, Tile tile, const Left *left, int64_t first_row,
                      const Panels *panels, int64_t first_step, int64_t end_step) {
    int64_t row_stride = left->row_stride, step_stride = left->step_stride;
    int64_t width = panels->stride ? panels->stride : least(PANEL_COLS, panels->cols - tile.col);
    const Cell *cells =
        left->cells + (first_row + tile.row) * row_stride + first_step * step_stride;
    const Cell *panel =
        panels->cells + tile.col * (panels->stride ? 1 : panels->steps) + first_step * width;
    _Pragma("GCC unroll 2") for (int64_t step = end_step - first_step; step > 0; step--) {
        Vec b[TILE_VECTORS];
        EACH_VECTOR(tile) {
            b[v] = vec_load(panel + v * LANES);
        }
        EACH_ROW(tile) {
            Vec a = vec_splat(cells[r * row_stride]);
            EACH_VECTOR(tile) {
                sums[r][v] = multiply_add(b[v], a, sums[r][v], tile.paired);
            }
        }
        cells += step_stride;
        panel += width;
    }
}

INLINE void scale_sums(Sums sums, Tile tile, float scale) {
    if (scale != 1) {
        EACH_ROW(tile) {
            EACH_VECTOR(tile) {
                sums[r][v] *= scale;
            }
        }
    }
}

/* ---- The outlet. Here a tile's place is that in the result. ---- */

INLINE void drop_sums(Sums sums, Tile tile, const Dropout *dropout) {
    EACH_ROW(tile) {
        Bits counter = dropout_counter(dropout, tile.row + r, tile.col);
        EACH_VECTOR(tile) {
            Bits random = vec_mix(counter + (uint32_t)(v / 2 * LANES) * NPP_GOLDEN);
            sums[r][v] = vec_drop(sums[r][v], random, (int)(v % 2), dropout->threshold);
        }
    }
}

INLINE void add_matrix(Sums sums, Tile tile, const Matrix *matrix, NppDtype dtype) {
    int64_t stride = matrix->stride;
    Cursor from = cursor_at(matrix->data, dtype, tile.row * stride + tile.col);
    EACH_ROW(tile) {
        EACH_VECTOR(tile) {
            sums[r][v] += vec_read_whole(from, r * stride + v * LANES);
        }
    }
}

INLINE void write_matrix(Sums sums, Tile tile, const Matrix *matrix, NppDtype dtype) {
    int64_t stride = matrix->stride;
    Cursor to = cursor_at(matrix->data, dtype, tile.row * stride + tile.col);
    EACH_ROW(tile) {
        EACH_VECTOR(tile) {
            if (v % 2 == 1) {
                vec_write_two(to, r * stride + (v - 1) * LANES, sums[r][v - 1], sums[r][v]);
            } else if (v + 1 == tile.vectors) {
                vec_write_whole(to, r * stride + v * LANES, sums[r][v]);
            }
        }
    }
}

/* Sanitizers take a minute to compile a copy of this for each shape, so there all share one. */
#ifdef __SANITIZE_ADDRESS__
#define FOR_EACH_SHAPE __attribute__((noipa)) static
#else
#define FOR_EACH_SHAPE INLINE
#endif

FOR_EACH_SHAPE void let_out(Sums sums, Tile tile, const Outlet *outlet) {
    tile.row += outlet->row;
    tile.col += outlet->col;
    if (outlet->dropout->keys) {
        drop_sums(sums, tile, outlet->dropout);
    }
    scale_sums(sums, tile, outlet->scale);
    if (outlet->bias.data) {
        EACH_VECTOR(tile) {
            Vec bias = vec_read_whole(outlet->bias, tile.col + v * LANES);
            EACH_ROW(tile) {
                sums[r][v] += bias;
            }
        }
    }
    if (HAS_BF16 && outlet->addend->data && outlet->addend->dtype == NPP_BF16) {
        add_matrix(sums, tile, outlet->addend, NPP_BF16);
    } else if (outlet->addend->data) {
        add_matrix(sums, tile, outlet->addend, NPP_F32);
    }
    if (HAS_BF16 && outlet->result->dtype == NPP_BF16) {
        write_matrix(sums, tile, outlet->result, NPP_BF16);
    } else {
        write_matrix(sums, tile, outlet->result, NPP_F32);
    }
}

/* ---- Tiles ---- */

INLINE void multiply_tile(const Job *job, Tile tile) {
    const Extent *extent = job->extent;
    Matrix c = f32_matrix(job->c, job->stride);
    Sums sums;
    EACH_ROW(tile) {
        EACH_VECTOR(tile) {
            sums[r][v] = extent->accumulate
                             ? vec_load(job->c + (tile.row + r) * c.stride + tile.col + v * LANES)
                             : vec_zero();
        }
    }
    add_steps(sums, tile, job->left, extent->first_row, job->panels, extent->first_step,
              extent->end_step);
    const Rider *rider = extent->rider;
    if (rider) {
        scale_sums(sums, tile, rider->scale);
        add_steps(sums, tile, &rider->left, extent->first_row, &rider->panels, 0, rider->steps);
    }
    if (extent->outlet) {
        Sums finished; /* so that `sums` can stay in registers even if this is a call */
        EACH_ROW(tile) {
            EACH_VECTOR(tile) {
                finished[r][v] = sums[r][v];
            }
        }
        let_out(finished, tile, extent->outlet);
    } else {
        write_matrix(sums, tile, &c, NPP_F32);
    }
}

/* Each shape is a function of its own, so that it has every register. */
typedef void TileFunction(const Job *job, int64_t row, int64_t col);

#define TILE(rows, vectors, paired)                                                                \
    static void tile_##rows##_##vectors##_##paired(const Job *job, int64_t row, int64_t col) {     \
        multiply_tile(job, (Tile){row, col, rows, vectors, paired});                               \
    }
#define NAME(rows, vectors, paired)                                                                \
    [paired][(vectors)-1][rows] = tile_##rows##_##vectors##_##paired,

// clang-format off
#define HEIGHTS(EACH, vectors, paired) \
    EACH(1, vectors, paired) EACH(2, vectors, paired) EACH(4, vectors, paired) \
    EACH(6, vectors, paired)
#define NARROW(EACH, paired) HEIGHTS(EACH, 1, paired) HEIGHTS(EACH, 2, paired) EACH(12, 1, paired)
#if LANES == 16
#define SHAPES(EACH, paired) \
    NARROW(EACH, paired) HEIGHTS(EACH, 3, paired) HEIGHTS(EACH, 4, paired) EACH(12, 2, paired)
#else
#define SHAPES NARROW
#endif
// clang-format on
#if HAS_BF16
#define TILES(EACH) SHAPES(EACH, 0) SHAPES(EACH, 1)
#else
#define TILES(EACH) SHAPES(EACH, 0)
#endif

TILES(TILE)

static TileFunction *const tiles[2][TILE_VECTORS][STRIP_ROWS + 1] = {TILES(NAME)};

/* The height of the next tile, when `rows` are left. */
INLINE int64_t tile_rows(int64_t rows, int64_t vectors) {
    if (vectors <= TALL_VECTORS && rows >= STRIP_ROWS) {
        return STRIP_ROWS;
    }
    return rows >= TILE_ROWS && rows != 8 ? TILE_ROWS : rows >= 4 ? 4 : least(rows, 2);
}

INLINE void look_to_addend(const Outlet *outlet, int64_t row, int64_t col, int64_t rows) {
    int64_t bytes = element_bytes(outlet->addend->dtype), stride = outlet->addend->stride * bytes;
    const char *data = matrix_at(outlet->addend, outlet->row + row, outlet->col + col).data;
    for (int64_t r = 0; r < rows; r++, data += stride) {
        for (int64_t i = 0; i < PANEL_COLS * bytes; i += CACHE_LINE) {
            prefetch(data + i);
        }
    }
}

void npp_tiles_multiply(const Left *left, const Panels *panels, const Extent *extent, float *c,
                        int64_t stride) {
    const Job job = {left, panels, extent, c, stride};
    bool fetches_addend =
        extent->outlet && extent->outlet->addend->data && extent->end_step >= LONG_STEPS;
    for (int64_t col = 0; col < extent->cols; col += PANEL_COLS) {
        int64_t vectors = divide_up(least(PANEL_COLS, extent->cols - col), LANES);
        for (int64_t row = 0, rows; row < extent->rows; row += rows) {
            rows = tile_rows(extent->rows - row, vectors);
            for (int i = 0; extent->lookaheads && i < LOOKAHEADS; i++) {
                look_ahead(&extent->lookaheads[i]);
            }
            if (fetches_addend) {
                look_to_addend(extent->outlet, row, col, rows);
            }
            tiles[extent->paired][vectors - 1][rows](&job, row, col);
        }
    }
}
