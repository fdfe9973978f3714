/* Makes panels of weights in one pass: each vector goes from its codes to its place without leaving
 * the registers. This serves blocks whose sides are round numbers, as they are in real models. */
#include "tiles.h"

enum { RUN = NPP_QUANT_BLOCK }; /* columns that are decoded together */

/* Below, `kind` is the matrix's type, with NPP_NF4 for all those of 4 bits. */
typedef struct {
    const char *data;
    VecTable table; /* of 4-bit values, scaled; in its first part rounded to bf16, if paired */
    float scale;    /* of int8 codes */
} Run;

INLINE Run run_at(const Matrix *matrix, NppDtype kind, bool paired, VecTable values, int64_t row,
                  int64_t col) {
    int64_t index = row * matrix->stride + col;
    Run run = {.data = (const char *)matrix->data + (index * element_bits(kind) >> 3)};
    if (kind == NPP_INT8) {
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
    if (kind == NPP_BF16) {
        return paired ? vec_load(run->data + 2 * col)
                      : vec_read_whole(cursor_at(run->data, kind, 0), col);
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

INLINE void pack_across(const Matrix *matrix, NppDtype kind, bool paired, Block block,
                        Cell *buffer) {
    VecTable values = vec_table(npp_4bit_values(matrix->dtype));
    int64_t steps = round_up(cells_for(block.rows, paired), LANES);
    for (int64_t step = 0; step < cells_for(block.rows, paired); step++) {
        int64_t row = block.row + (paired ? 2 * step : step);
        for (int64_t c = 0; c < block.cols; c += RUN) {
            Cell *to = buffer + c * steps + step * PANEL_COLS;
            Run run = run_at(matrix, kind, paired, values, row, block.col + c);
#if HAS_BF16
            if (paired) {
                Run odd = run_at(matrix, kind, true, values, row + 1, block.col + c);
                UNROLLED for (int64_t col = 0; col < RUN; col += PAIRED_LANES) {
                    Vec upper = decode(&run, kind, true, col),
                        lower = decode(&odd, kind, true, col);
                    vec_store(to + col, pairs_zip(upper, lower, 0));
                    vec_store(to + col + LANES, pairs_zip(upper, lower, 1));
                }
                continue;
            }
#endif
            UNROLLED for (int64_t col = 0; col < RUN; col += LANES) {
                vec_store(to + col / PANEL_COLS * PANEL_COLS * steps + col % PANEL_COLS,
                          decode(&run, kind, false, col));
            }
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
    if (matrix->dtype == NPP_BF16) {
        pack(matrix, NPP_BF16, across, paired, block, buffer);
    } else if (matrix->dtype == NPP_INT8) {
        pack(matrix, NPP_INT8, across, paired, block, buffer);
    } else {
        pack(matrix, NPP_NF4, across, paired, block, buffer);
    }
}

bool npp_pack_weights(const Matrix *shared, Block block, bool across, bool paired, Cell *buffer) {
    const Matrix matrix = *shared; /* which the stores below cannot change */
    bool is_aligned = element_bits(matrix.dtype) > 4 || (matrix.stride | block.col) % RUN == 0;
    if ((matrix.dtype != NPP_BF16 && !npp_dtype_is_quantized(matrix.dtype)) ||
        matrix.dropout.keys || !is_aligned || block.cols % RUN != 0 ||
        block.rows % (across ? 2 : LANES) != 0) {
        return false;
    }
    if (HAS_BF16 && paired) {
        pack_any(&matrix, across, true, block, buffer);
    } else {
        pack_any(&matrix, across, false, block, buffer);
    }
    return true;
}
