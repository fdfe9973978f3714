/* Multiplies cache-sized blocks, c = left * panels, a tile of registers at a time.
 *
 * A step is one cell of the dimension being summed. A matrix lies `along` that dimension when its
 * rows run in it, and `across` it when its columns do. Each sum adds its steps in order, so the
 * result does not depend on how a product is cut into blocks. */
#ifndef NPP_CPU_TILES_H
#define NPP_CPU_TILES_H

#include "matrix.h"

enum {
    PANEL_COLS = TILE_VECTORS * LANES,
    TILE_ROWS = 6,
    STRIP_ROWS = 12, /* a multiple of every tile's height */
    LEFT_ROWS = 4 * STRIP_ROWS,
};

/* The operand whose cells are broadcast. Any layout will do, so it is often the matrix itself. */
typedef struct {
    const Cell *cells;
    int64_t row_stride, step_stride;
} Left;

/* The operand that is loaded as vectors: panels of [steps][PANEL_COLS] one after another, the last
 * perhaps narrower. Both counts are padded to whole vectors. */
typedef struct {
    const Cell *cells;
    int64_t steps, cols;
    int64_t stride; /* if not 0, the panels lie side by side in a matrix with this stride */
} Panels;

#define npp_left_along PER_ISA(npp_left_along)
#define npp_left_across PER_ISA(npp_left_across)
#define npp_panels_along PER_ISA(npp_panels_along)
#define npp_panels_across PER_ISA(npp_panels_across)
#define npp_pack_direct PER_ISA(npp_pack_direct)
#define npp_tiles_multiply PER_ISA(npp_tiles_multiply)

/* Each buffer has room for the block's cells, with both counts padded to whole vectors. The block
 * of npp_left_across has at most LEFT_ROWS columns. */
Left npp_left_along(const Matrix *matrix, Block block, bool paired, Cell *buffer);
Left npp_left_across(const Matrix *matrix, Block block, bool paired, Cell *buffer);
Panels npp_panels_along(const Matrix *matrix, Block block, bool paired, Cell *buffer);
Panels npp_panels_across(const Matrix *matrix, Block block, bool paired, Cell *buffer);

/* The quick way of those last two. It says whether it could take the block. */
bool npp_pack_direct(const Matrix *matrix, Block block, bool across, bool paired, Cell *buffer);

/* Memory that will be needed soon: `rows` runs of `bytes`. Each tile asks for a few of its lines.
 */
typedef struct {
    const char *row;
    int64_t rows, bytes, stride;
    int64_t offset, lines_per_tile;
} Lookahead;

enum { LOOKAHEADS = 2 };

/* With a weaker hint, Zen 5 lets many of the lines go before they are used. */
INLINE void prefetch(const void *data) {
    __builtin_prefetch(data, 0, 3);
}

/* Asks for a tile's share of the lines. */
INLINE void look_ahead(Lookahead *ahead) {
    const char *row = ahead->row;
    int64_t rows = ahead->rows, offset = ahead->offset;
    for (int64_t count = ahead->lines_per_tile; count > 0 && rows > 0; count--) {
        prefetch(row + offset);
        offset += CACHE_LINE;
        if (offset >= ahead->bytes) {
            offset = 0;
            row += --rows > 0 ? ahead->stride : 0;
        }
    }
    ahead->row = row;
    ahead->rows = rows;
    ahead->offset = offset;
}

/* A second, thin product that is added while the sums are still in registers. */
typedef struct {
    float scale; /* of the sums before it */
    Left left;
    Panels panels;
    int64_t steps;
} Rider;

/* Takes finished sums from the registers: result = dropout(sums) * scale + bias + addend. */
typedef struct {
    int64_t row, col; /* where the sums belong; the column starts a pair of vectors */
    const Dropout *dropout;
    float scale;
    Cursor bias; /* data is NULL in an absent bias or addend */
    const Matrix *addend, *result;
} Outlet;

/* The types that an outlet's addend and result may have. Their columns must be whole vectors. */
INLINE bool suits_outlet(NppDtype dtype) {
    return dtype == NPP_F32 || (HAS_BF16 && dtype == NPP_BF16);
}

typedef struct {
    int64_t rows, cols;           /* of c, whose rows are written as whole vectors */
    int64_t first_row;            /* of the left operands */
    int64_t first_step, end_step; /* of both operands */
    bool paired, accumulate;
    /* These may be NULL. With an outlet, c is only read. */
    const Rider *rider;
    const Outlet *outlet;
    Lookahead *lookaheads; /* LOOKAHEADS of them */
} Extent;

void npp_tiles_multiply(const Left *left, const Panels *panels, const Extent *extent, float *c,
                        int64_t stride);

#endif
