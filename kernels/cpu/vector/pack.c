/* Lays blocks out for the tiles. Values that need converting pass through a buffer that stays in
 * the first-level cache. */
#include "tiles.h"

enum { STAGE_ROWS = 16, STAGE_CELLS = 192 };

typedef struct {
    const char *data;
    int64_t row_bytes;
    NppDtype dtype;
} Rows;

static Rows rows_in_place(const Matrix *matrix, Block block) {
    return (Rows){matrix_at(matrix, block.row, block.col).data,
                  matrix->stride * element_bytes(matrix->dtype), matrix->dtype};
}

/* Stages a block, with rows of zeros after it up to `rows`. */
static Rows stage_rows(const Matrix *matrix, Block block, int64_t rows, bool paired, Cell *stage) {
    npp_matrix_read(matrix, block, paired, stage, STAGE_CELLS);
    for (int64_t r = block.rows; r < rows; r++) {
        for (int64_t c = 0; c < cells_for(block.cols, paired); c += LANES) {
            vec_store(stage + r * STAGE_CELLS + c, vec_zero());
        }
    }
    return (Rows){(const char *)stage, STAGE_CELLS * sizeof(Cell), cell_dtype(paired)};
}

Left npp_left_along(const Matrix *matrix, Block block, bool paired, Cell *buffer) {
    if (holds_cells(matrix, paired) &&
        (!paired || (matrix->stride | block.col | block.cols) % 2 == 0)) {
        return (Left){(const Cell *)rows_in_place(matrix, block).data,
                      cells_for(matrix->stride, paired), 1};
    }
    int64_t stride = round_up(cells_for(block.cols, paired), LANES);
    npp_matrix_read(matrix, block, paired, buffer, stride);
    return (Left){buffer, stride, 1};
}

Panels npp_panels_along(const Matrix *matrix, Block block, bool paired, Cell *buffer) {
    _Alignas(Vec) Cell stage[STAGE_ROWS * STAGE_CELLS];
    int64_t per_cell = paired ? 2 : 1;
    Panels panels = {buffer, round_up(cells_for(block.cols, paired), LANES),
                     round_up(block.rows, LANES), 0};
    if (npp_pack_direct(matrix, block, false, paired, buffer)) {
        return panels;
    }
    for (int64_t r = 0; r < block.rows; r += LANES) {
        int64_t panel = r / PANEL_COLS * PANEL_COLS, width = least(PANEL_COLS, panels.cols - panel);
        Cell *to = buffer + panel * panels.steps + (r - panel);
        for (int64_t c = 0; c < block.cols; c += STAGE_CELLS * per_cell) {
            Block part = {block.row + r, block.col + c, least(LANES, block.rows - r),
                          least(STAGE_CELLS * per_cell, block.cols - c)};
            bool is_whole = part.rows == LANES && (part.cols & (LANES * per_cell - 1)) == 0;
            Rows from = is_whole && holds_cells(matrix, paired)
                            ? rows_in_place(matrix, part)
                            : stage_rows(matrix, part, LANES, paired, stage);
            for (int64_t step = 0; step < cells_for(part.cols, paired); step += LANES) {
                Vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) {
                    square[i] = vec_load(from.data + i * from.row_bytes + step * sizeof(Cell));
                }
                vec_transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++, to += width) {
                    vec_store(to, square[i]);
                }
            }
        }
    }
    return panels;
}

/* One vector of columns, over the steps that `count` rows make. */
INLINE void copy_steps(Rows from, int64_t col, int64_t count, bool paired, Cell *to,
                       int64_t width) {
#if HAS_BF16
    if (paired && from.dtype == NPP_F32) {
        const char *even = from.data + 4 * col;
        for (int64_t r = 0; r < count; r += 2, even += 2 * from.row_bytes, to += width) {
            vec_store(to, pairs_round_interleave(vec_load(even), vec_load(even + from.row_bytes)));
        }
        return;
    }
    if (paired) {
        const char *even = from.data + 2 * col;
        for (int64_t r = 0; r < count; r += 2, even += 2 * from.row_bytes, to += width) {
            vec_store(to, pairs_interleave(even, even + from.row_bytes));
        }
        return;
    }
#endif
    (void)paired;
    for (int64_t r = 0; r < count; r++, to += width) {
        vec_store(to, vec_load(from.data + r * from.row_bytes + 4 * col));
    }
}

Panels npp_panels_across(const Matrix *matrix, Block block, bool paired, Cell *buffer) {
    _Alignas(Vec) Cell stage[STAGE_ROWS * STAGE_CELLS];
    int64_t stage_cols = paired ? 2 * STAGE_CELLS : STAGE_CELLS;
    Panels panels = {buffer, round_up(cells_for(block.rows, paired), LANES),
                     round_up(block.cols, LANES), 0};
    if (npp_pack_direct(matrix, block, true, paired, buffer)) {
        return panels;
    }
    for (int64_t r = 0; r < block.rows; r += STAGE_ROWS) {
        for (int64_t c = 0; c < block.cols; c += stage_cols) {
            Block part = {block.row + r, block.col + c, least(STAGE_ROWS, block.rows - r),
                          least(stage_cols, block.cols - c)};
            int64_t rows = paired ? round_up(part.rows, 2) : part.rows;
            bool is_whole = part.rows == rows && part.cols % LANES == 0;
            Rows from = is_whole && (holds_cells(matrix, paired) || holds_cells(matrix, false))
                            ? rows_in_place(matrix, part)
                            : stage_rows(matrix, part, rows, paired, stage);
            for (int64_t i = 0; i < part.cols; i += LANES) {
                int64_t panel = (c + i) / PANEL_COLS * PANEL_COLS;
                int64_t width = least(PANEL_COLS, panels.cols - panel);
                Cell *to =
                    buffer + panel * panels.steps + cells_for(r, paired) * width + (c + i - panel);
                copy_steps(from, i, rows, paired, to, width);
            }
        }
    }
    return panels;
}

/* Paired, the block makes a single panel, which is a left operand as it stands. */
Left npp_left_across(const Matrix *matrix, Block block, bool paired, Cell *buffer) {
    int64_t width = round_up(block.cols, LANES);
    if (!paired) {
        npp_matrix_read(matrix, block, false, buffer, width);
        return (Left){buffer, 1, width};
    }
    return (Left){npp_panels_across(matrix, block, true, buffer).cells, 1, width};
}
