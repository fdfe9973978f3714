/* A block of a product by our own tiles, in rounds. A round dequantizes part of b into panels that
 * fill a good share of the second-level cache, and streams the rows of a past them. Meanwhile the
 * next round's part of b is fetched from memory. */
#include "product.h"
#include "tiles.h"

enum {
    ROUND_STEPS = 512, /* of one term, in one set of panels */
    RIDER_STEPS = 64,  /* a second term this thin goes along with the end of the first */
    MAX_STEPS = ROUND_STEPS + RIDER_STEPS,
    ROUND_COL_UNIT = 64, /* whole panels, and whole 4-bit blocks */
};

typedef struct {
    Cell panels[PANEL_BYTES / sizeof(Cell) + (size_t)RIDER_STEPS * BLOCK_COLS];
    Cell left[LEFT_ROWS * MAX_STEPS];
    float sums[BLOCK_ROWS * BLOCK_COLS]; /* all the rows only if the depth takes several rounds */
} Scratch;
_Static_assert(sizeof(Scratch) <= NPP_SCRATCH_BYTES, "too large");

/* A stretch of one term's depth. */
typedef struct {
    const Term *term;
    int64_t from, depth;
    Panels panels;
    Left left;
} Piece;

enum { NEXT_CODES, NEXT_SCALES };

typedef struct {
    Block block;
    Piece pieces[2];
    int count;
    bool is_first, is_last; /* for this block */
    Lookahead lookaheads[LOOKAHEADS];
} Round;

/* Equal stretches, of whole 4-bit blocks and so of whole vectors of cells. */
static int64_t piece_depth(const Term *term, bool paired) {
    int64_t depth = most(1, term->depth);
    return round_up(divide_up(depth, divide_up(cells_for(depth, paired), ROUND_STEPS)),
                    NPP_QUANT_BLOCK);
}

static bool has_rider(const Product *product) {
    int64_t steps = cells_for(product->terms[1].depth, product->paired);
    return steps > 0 && steps <= RIDER_STEPS;
}

int64_t npp_product_round_cols(const Product *product, int64_t cols) {
    int64_t depth = piece_depth(&product->terms[0], product->paired);
    if (!has_rider(product)) {
        depth = most(depth, piece_depth(&product->terms[1], product->paired));
    }
    int64_t fitting = (int64_t)(PANEL_BYTES / sizeof(Cell)) / cells_for(depth, product->paired);
    int64_t widest = least(BLOCK_COLS, fitting / ROUND_COL_UNIT * ROUND_COL_UNIT);
    return least(cols, round_up(divide_up(cols, divide_up(cols, widest)), ROUND_COL_UNIT));
}

static Round round_at(const Product *product, Block block, const Term *term, int64_t from) {
    const Term *second = &product->terms[1];
    int64_t depth = least(piece_depth(term, product->paired), term->depth - from);
    bool is_last_term = term == second || !second->depth || has_rider(product);
    Round round = {.block = block,
                   .pieces = {{.term = term, .from = from, .depth = depth},
                              {.term = second, .depth = second->depth}},
                   .is_first = term != second && from == 0,
                   .is_last = is_last_term && from + depth == term->depth};
    round.count = round.is_last && has_rider(product) ? 2 : 1;
    return round;
}

/* Its count of pieces is 0 when the columns up to `end` are done. */
static Round next_round(const Product *product, const Round *round, int64_t end) {
    const Piece *piece = round->pieces;
    Block block = round->block;
    if (piece->from + piece->depth < piece->term->depth) {
        return round_at(product, block, piece->term, piece->from + piece->depth);
    }
    if (!round->is_last) {
        return round_at(product, block, &product->terms[1], 0);
    }
    block.col += block.cols;
    if (block.col == end) {
        return (Round){0};
    }
    block.cols = least(block.cols, end - block.col);
    return round_at(product, block, product->terms, 0);
}

static Block b_block(const Round *round, const Piece *piece) {
    return operand_block(piece->term->b_across, round->block.col, round->block.cols, piece->from,
                         piece->depth);
}

/* Covers a block of an array that has `bits` for every `per` elements, within `tiles` tiles. */
static Lookahead lookahead_of(const Matrix *matrix, const void *data, int64_t bits, int64_t per,
                              Block block, int64_t tiles) {
    Lookahead ahead = {.row = (const char *)data +
                              (block.row * matrix->stride + block.col) / per * bits / 8,
                       .rows = block.rows,
                       .bytes = divide_up(block.cols * bits, per * 8),
                       .stride = matrix->stride * bits / (per * 8)};
    if (ahead.stride - ahead.bytes < CACHE_LINE) {
        ahead.bytes += (ahead.rows - 1) * ahead.stride;
        ahead.rows = 1;
    }
    if (((uintptr_t)ahead.row | (uintptr_t)ahead.stride) % CACHE_LINE != 0) {
        ahead.bytes += CACHE_LINE - 1; /* a run may straddle one more line */
    }
    ahead.lines_per_tile = divide_up(ahead.rows * divide_up(ahead.bytes, CACHE_LINE), tiles);
    return ahead;
}

static int64_t tiles_in(Block block) {
    return most(1, block.rows / TILE_ROWS * (block.cols / PANEL_COLS));
}

static void look_to_round(Lookahead lookaheads[LOOKAHEADS], const Round *next, int64_t tiles) {
    const Matrix *b = &next->pieces[0].term->b;
    Block block = b_block(next, next->pieces);
    lookaheads[NEXT_CODES] = lookahead_of(b, b->data, element_bits(b->dtype), 1, block, tiles);
    if (element_bits(b->dtype) == 4) {
        int64_t bits = npp_dtype_is_nested(b->dtype) ? 8 : 32;
        lookaheads[NEXT_SCALES] = lookahead_of(b, b->scales, bits, NPP_QUANT_BLOCK, block, tiles);
    }
}

/* No round comes before the first. Asked for in order, its lines at least arrive together. */
static void fetch_round(const Round *round) {
    Lookahead lookaheads[LOOKAHEADS] = {0};
    look_to_round(lookaheads, round, 1);
    look_ahead(&lookaheads[NEXT_SCALES]);
    look_ahead(&lookaheads[NEXT_CODES]);
}

/* Whether b is better left where it is: it has a panel's layout, or too few rows would use a copy.
 */
static bool stays_in_place(const Product *product, const Term *term, Block block) {
    return term->b_across && !product->paired && holds_cells(&term->b, false) &&
           block.cols % LANES == 0 && (term->b.stride <= PANEL_COLS || product->is_transposed);
}

static void pack_panels(const Product *product, Round *round, Cell *buffer) {
    for (Piece *piece = round->pieces; piece < round->pieces + round->count; piece++) {
        const Matrix *b = &piece->term->b;
        Block block = b_block(round, piece);
        if (stays_in_place(product, piece->term, block)) {
            piece->panels = (Panels){(const Cell *)matrix_at(b, block.row, block.col).data,
                                     round_up(block.rows, LANES), block.cols, b->stride};
            continue;
        }
        piece->panels = (piece->term->b_across ? npp_panels_across : npp_panels_along)(
            b, block, product->paired, buffer);
        buffer += piece->panels.steps * piece->panels.cols;
    }
}

static void pack_left(const Product *product, Round *round, int64_t row, int64_t rows,
                      Cell *buffer) {
    for (Piece *piece = round->pieces; piece < round->pieces + round->count; piece++) {
        const Term *term = piece->term;
        Block part = operand_block(term->a_across, row, rows, piece->from, piece->depth);
        piece->left = (term->a_across ? npp_left_across : npp_left_along)(&term->a, part,
                                                                          product->paired, buffer);
        buffer += piece->panels.steps * LEFT_ROWS;
    }
}

/* Whether the tiles can write the result themselves. */
static bool has_outlet(const Product *product, Block block) {
    return !product->is_transposed && block.cols % LANES == 0 &&
           suits_outlet(product->result.dtype) && suits_outlet(product->addend.dtype);
}

static void multiply_strip(const Product *product, Round *round, Block strip, int64_t left_row,
                           float *sums, int64_t stride) {
    const Piece *piece = &round->pieces[0], *second = &round->pieces[1];
    if (piece->term == &product->terms[1] && piece->from == 0) {
        npp_product_scale(product, strip, sums, stride);
    }
    Rider rider = {product->scale, second->left, second->panels,
                   cells_for(second->depth, product->paired)};
    Outlet outlet = {.row = strip.row,
                     .col = strip.col,
                     .dropout = &product->dropout,
                     .scale = product->terms[1].depth ? 1 : product->scale,
                     .bias = product->bias,
                     .addend = &product->addend,
                     .result = &product->result};
    bool looks_ahead = piece->panels.steps > RIDER_STEPS && strip.cols >= PANEL_COLS;
    Extent extent = {.rows = strip.rows,
                     .cols = strip.cols,
                     .first_row = left_row,
                     .end_step = cells_for(piece->depth, product->paired),
                     .paired = product->paired,
                     .accumulate = !round->is_first,
                     .rider = round->count > 1 ? &rider : NULL,
                     .outlet = round->is_last && has_outlet(product, strip) ? &outlet : NULL,
                     .lookaheads = looks_ahead ? round->lookaheads : NULL};
    npp_tiles_multiply(&piece->left, &piece->panels, &extent, sums, stride);
    if (round->is_last && !extent.outlet && !product->is_transposed) {
        npp_product_finish(product, strip, sums, stride);
    }
}

static void run_round(const Product *product, Round *round, Scratch *scratch) {
    pack_panels(product, round, scratch->panels);
    Block block = round->block;
    int64_t stride = round_up(block.cols, LANES);

    bool keeps_sums = !round->is_first || !round->is_last || product->is_transposed;
    int64_t packed = round->pieces[0].term->a_across ? LEFT_ROWS : STRIP_ROWS; /* rows at once */
    for (int64_t r = 0, left_row = 0; r < block.rows; r += STRIP_ROWS) {
        if (left_row == 0) {
            pack_left(product, round, block.row + r, least(packed, block.rows - r), scratch->left);
        }
        Block strip = {block.row + r, block.col, least(STRIP_ROWS, block.rows - r), block.cols};
        multiply_strip(product, round, strip, left_row,
                       scratch->sums + (keeps_sums ? r * stride : 0), stride);
        left_row = left_row + STRIP_ROWS < packed ? left_row + STRIP_ROWS : 0;
    }
    if (round->is_last && product->is_transposed) {
        npp_product_finish(product, block, scratch->sums, stride);
    }
}

void npp_product_by_tiles(const Product *product, Block block, int64_t col, int64_t cols,
                          void *scratch) {
    int64_t end = block.col + block.cols;
    Block part = {block.row, block.col + col, block.rows, least(cols, block.cols - col)};
    Round round = round_at(product, part, product->terms, 0);
    if (col == 0) {
        fetch_round(&round);
    }
    for (Round next; round.count > 0 && round.block.col == part.col; round = next) {
        next = next_round(product, &round, end);
        if (next.count > 0) {
            look_to_round(round.lookaheads, &next, tiles_in(round.block));
        }
        run_round(product, &round, scratch);
    }
}
