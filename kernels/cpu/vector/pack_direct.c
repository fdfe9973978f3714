/* Makes panels in one pass: each vector goes from the matrix to its place without leaving the
 * registers. This serves blocks whose sides are round numbers, as they are in real models. */
#include "tiles.h"

/* The columns that are decoded together, along and across. They lie under one 4-bit scale. */
enum { RUN = NPP_QUANT_BLOCK, SHORT_RUN = RUN / 2 };
enum { ROWS_AHEAD = 8 };

/* Below, `kind` is the matrix's type, with NPP_NF4 for all those of 4 bits. DROPPED stands for
 * cells under dropout. */
#define DROPPED NPP_DTYPE_COUNT

typedef struct {
    VecTable table; /* of 4-bit values, scaled; in its first part rounded to bf16, if paired */
    Bits counter;   /* of dropout, like the threshold */
    const char *data;
    float scale; /* of int8 codes */
    uint32_t threshold;
} Run;

INLINE int64_t bytes_of(int64_t elements, NppDtype kind, bool paired) {
    return elements * element_bits(kind == DROPPED ? cell_dtype(paired) : kind) >> 3;
}

/* Decoding leaves the processor little room to run ahead, so it asks for the `bytes` that lie
 * `distance` past a run. That is harmless past the end. */
INLINE void look_past(const Run *run, int64_t distance, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += CACHE_LINE) {
        prefetch(run->data + distance + i);
    }
}

INLINE Run run_at(const Matrix *matrix, NppDtype kind, bool paired, VecTable values, int64_t row,
                  int64_t col) {
    int64_t index = row * matrix->stride + col;
    Run run;
    run.data = (const char *)matrix->data + bytes_of(index, kind, paired);
    if (kind == DROPPED) {
        run.counter = dropout_counter(&matrix->dropout, row, 0) + (uint32_t)(col / 2) * NPP_GOLDEN;
        run.threshold = matrix->dropout.threshold;
    } else if (kind == NPP_INT8) {
        run.scale = ((const float *)matrix->scales)[row];
    } else if (kind == NPP_NF4) {
        run.table = vec_table_scale(values, block_scale(matrix, index));
        run.table.parts[0] = to_cells(run.table.parts[0], run.table.parts[0], paired);
    }
    return run;
}

/* The vector of cells that starts at column `col` of the run. */
INLINE Vec decode(const Run *run, NppDtype kind, bool paired, int64_t col) {
    if (kind == NPP_INT8) {
        return int8_cells((const int8_t *)run->data + col, run->scale, paired);
    }
    if (kind == DROPPED) {
        return drop_cells(vec_load((const Cell *)run->data + cells_for(col, paired)), run->counter,
                          col, run->threshold, paired);
    }
    if (kind != NPP_NF4) {
        return float_cells(cursor_at(run->data, kind, 0), col, paired);
    }
    const uint8_t *codes = (const uint8_t *)run->data + col / 2;
#if HAS_BF16
    if (paired) {
        return pairs_lookup(run->table.parts[0], codes);
    }
#endif
    return vec_lookup(run->table, vec_nibbles(codes));
}

INLINE void pack_along(const Matrix *matrix, NppDtype kind, bool paired, Block block,
                       Cell *buffer) {
    VecTable values = vec_table(npp_4bit_values(matrix->dtype));
    int64_t steps = cells_for(block.cols, paired);
    for (int64_t panel = 0; panel < block.rows; panel += PANEL_COLS) {
        int64_t width = least(PANEL_COLS, block.rows - panel);
        for (int64_t c = 0; c < block.cols; c += RUN) {
            for (int64_t r = 0; r < width; r += LANES) {
                Run runs[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) {
                    runs[i] = run_at(matrix, kind, paired, values, block.row + panel + r + i,
                                     block.col + c);
                    look_past(&runs[i], bytes_of(2L * RUN, kind, paired),
                              bytes_of(RUN, kind, paired));
                }
                Cell *to = buffer + panel * steps + cells_for(c, paired) * width + r;
                for (int64_t col = 0; col < RUN; col += span_of(paired)) {
                    Vec square[LANES];
                    UNROLLED for (int i = 0; i < LANES; i++) {
                        square[i] = decode(&runs[i], kind, paired, col);
                    }
                    vec_transpose(square);
                    UNROLLED for (int i = 0; i < LANES; i++, to += width) {
                        vec_store(to, square[i]);
                    }
                }
            }
        }
    }
}

/* A run of one step. `to` is its place in its first panel, and `next` leads to the one after. */
INLINE void pack_run(const Matrix *matrix, NppDtype kind, bool paired, VecTable values, int64_t row,
                     int64_t col, Cell *to, int64_t next) {
    Run run = run_at(matrix, kind, paired, values, row, col);
    int64_t distance = bytes_of(ROWS_AHEAD * matrix->stride, kind, paired);
    look_past(&run, distance, bytes_of(SHORT_RUN, kind, paired));
#if HAS_BF16
    if (paired) {
        Run odd = run_at(matrix, kind, true, values, row + 1, col);
        look_past(&odd, distance, bytes_of(SHORT_RUN, kind, true));
        Vec upper = decode(&run, kind, true, 0), lower = decode(&odd, kind, true, 0);
        vec_store(to, pairs_zip(upper, lower, 0));
        vec_store(to + LANES, pairs_zip(upper, lower, 1));
        return;
    }
#endif
    UNROLLED for (int64_t c = 0; c < SHORT_RUN; c += LANES) {
        vec_store(to + c / PANEL_COLS * next + c % PANEL_COLS, decode(&run, kind, false, c));
    }
}

INLINE void pack_across(const Matrix *matrix, NppDtype kind, bool paired, Block block,
                        Cell *buffer) {
    VecTable values = vec_table(npp_4bit_values(matrix->dtype));
    int64_t steps = round_up(cells_for(block.rows, paired), LANES), next = PANEL_COLS * steps;
    for (int64_t step = 0; step < cells_for(block.rows, paired); step++) {
        int64_t row = block.row + (paired ? 2 * step : step), c = 0;
        for (; c + RUN <= block.cols; c += RUN) {
            UNROLLED for (int64_t i = 0; i < RUN; i += SHORT_RUN) {
                pack_run(matrix, kind, paired, values, row, block.col + c + i,
                         buffer + c * steps + step * PANEL_COLS + i / PANEL_COLS * next +
                             i % PANEL_COLS,
                         next);
            }
        }
        if (c < block.cols) {
            pack_run(matrix, kind, paired, values, row, block.col + c,
                     buffer + c * steps + step * least(SHORT_RUN, PANEL_COLS), next);
        }
    }
}

INLINE void pack(const Matrix *matrix, NppDtype kind, bool across, bool paired, Block block,
                 Cell *buffer) {
    if (across) {
        pack_across(matrix, kind, paired, block, buffer);
    } else {
        pack_along(matrix, kind, paired, block, buffer);
    }
}

INLINE void pack_any(const Matrix *matrix, bool across, bool paired, Block block, Cell *buffer) {
    if (matrix->dropout.keys) {
        pack_across(matrix, DROPPED, paired, block, buffer);
    } else if (matrix->dtype == NPP_F32) {
        pack(matrix, NPP_F32, across, paired, block, buffer);
    } else if (matrix->dtype == NPP_BF16) {
        pack(matrix, NPP_BF16, across, paired, block, buffer);
    } else if (matrix->dtype == NPP_INT8) {
        pack(matrix, NPP_INT8, across, paired, block, buffer);
    } else {
        pack(matrix, NPP_NF4, across, paired, block, buffer);
    }
}

static bool suits(const Matrix *matrix, Block block, bool across, bool paired) {
    int64_t run = across ? SHORT_RUN : RUN;
    if (block.cols % run != 0 || block.rows % (across ? 2 : LANES) != 0) {
        return false;
    }
    if (matrix->dropout.keys) {
        return across && matrix->dtype == cell_dtype(paired);
    }
    if (element_bits(matrix->dtype) == 4) {
        return matrix->stride % run == 0 && block.col % run == 0;
    }
    return matrix->dtype == NPP_F32 || matrix->dtype == NPP_BF16 || matrix->dtype == NPP_INT8;
}

bool npp_pack_direct(const Matrix *shared, Block block, bool across, bool paired, Cell *buffer) {
    const Matrix matrix = *shared; /* which the stores below cannot change */
    if (!suits(&matrix, block, across, paired)) {
        return false;
    }
    if (HAS_BF16 && paired) {
        pack_any(&matrix, across, true, block, buffer);
    } else {
        pack_any(&matrix, across, false, block, buffer);
    }
    return true;
}
