/* Converts, dequantizes and drops out blocks of a matrix. */
#include "matrix.h"

Matrix npp_matrix_of(const NppView *view) {
    Matrix matrix = {.data = view->data, .dtype = view->dtype, .stride = view->cols};
    if (view->present && npp_dtype_is_quantized(view->dtype)) {
        NppQuantLayout layout = npp_quant_layout(view->dtype, view->rows, view->cols);
        const char *bytes = view->data;
        matrix.scales = bytes + layout.scales;
        if (npp_dtype_is_nested(view->dtype)) {
            matrix.nested_scales = (const float *)(bytes + layout.nested_scales);
            matrix.nested_map = (const float *)(bytes + layout.nested_map);
            matrix.nested_offset = *(const float *)(bytes + layout.nested_offset);
        }
    }
    return matrix;
}

Matrix npp_matrix_from(Matrix matrix, int64_t row) {
    if (!matrix.data) {
        return matrix;
    }
    int64_t skipped = row * matrix.stride, blocks = skipped / NPP_QUANT_BLOCK;
    matrix.data = (const char *)matrix.data + skipped * element_bits(matrix.dtype) / 8;
    matrix.dropout.keys = matrix.dropout.keys ? matrix.dropout.keys + row : NULL;
    if (npp_dtype_is_nested(matrix.dtype)) {
        matrix.scales = (const uint8_t *)matrix.scales + blocks;
        matrix.first_block += (size_t)blocks;
    } else if (npp_dtype_is_quantized(matrix.dtype)) {
        matrix.scales = (const float *)matrix.scales + (matrix.dtype == NPP_INT8 ? row : blocks);
    }
    return matrix;
}

/* ---- Dropout ---- */

Dropout npp_dropout_of(const NppAttrs *attrs, const NppView *keys) {
    if (!keys->present) {
        return (Dropout){.gain = 1};
    }
    uint32_t threshold = npp_dropout_threshold(attrs->dropout);
    return (Dropout){keys->data, attrs->salt, 0, threshold, 1 / (1 - attrs->dropout)};
}

void npp_dropout_apply(const Dropout *dropout, Block block, bool paired, Cell *cells,
                       int64_t stride) {
    uint32_t threshold = dropout->threshold;
    for (int64_t r = 0; dropout->keys && r < block.rows; r++, cells += stride) {
        Bits counter = dropout_counter(dropout, block.row + r, block.col);
        for (int64_t c = 0; c < block.cols; c += PAIRED_LANES) {
            Cell *first = cells + cells_for(c, paired), *second = first + LANES;
            vec_store(first, drop_cells(vec_load(first), counter, 0, threshold, paired));
            if (!paired && c + LANES < block.cols) {
                vec_store(second, drop_cells(vec_load(second), counter, LANES, threshold, false));
            }
            counter += LANES * NPP_GOLDEN;
        }
    }
}

/* ---- Reading ---- */

static float quantized_element(const Matrix *matrix, int64_t row, int64_t col) {
    int64_t index = row * matrix->stride + col;
    if (matrix->dtype == NPP_INT8) {
        return npp_int8_value(((const int8_t *)matrix->data)[index],
                              ((const float *)matrix->scales)[row]);
    }
    unsigned byte = ((const uint8_t *)matrix->data)[index / 2];
    return npp_4bit_values(matrix->dtype)[index % 2 ? byte & 15 : byte >> 4] *
           block_scale(matrix, index);
}

/* Whatever the faster loops leave: the ends of rows, and 4-bit rows that start at awkward places.
 */
static void read_ragged(const Matrix *matrix, Block block, bool paired, Cell *cells,
                        int64_t stride) {
    int64_t span = span_of(paired);
    for (int64_t r = 0; r < block.rows; r++) {
        for (int64_t c = 0; c < block.cols; c += span) {
            int64_t count = least(span, block.cols - c);
            Vec values[2] = {vec_zero(), vec_zero()};
            if (npp_dtype_is_quantized(matrix->dtype)) {
                for (int64_t i = 0; i < count; i++) {
                    ((float *)values)[i] =
                        quantized_element(matrix, block.row + r, block.col + c + i);
                }
            } else {
                for (int64_t i = 0; i < count; i += LANES) {
                    values[i / LANES] =
                        vec_read(matrix_at(matrix, block.row + r, block.col + c), i, count);
                }
            }
            vec_store(cells + r * stride + cells_for(c, paired),
                      to_cells(values[0], values[1], paired));
        }
    }
}

/* The columns are whole vectors of floats, so the last vector of cells may be half full. */
INLINE void read_floats(const Matrix *matrix, NppDtype dtype, Block block, bool paired, Cell *cells,
                        int64_t stride) {
    Cursor row = cursor_at(matrix->data, dtype, block.row * matrix->stride + block.col);
    int64_t row_bytes = matrix->stride * element_bytes(dtype);
    for (int64_t r = 0; r < block.rows; r++, row.data += row_bytes) {
        Cell *to = cells + r * stride;
        int64_t c = 0;
        for (; c + span_of(paired) <= block.cols; c += span_of(paired), to += LANES) {
            vec_store(to, float_cells(row, c, paired));
        }
        if (c < block.cols) {
            vec_store(to, to_cells(vec_read_whole(row, c), vec_zero(), paired));
        }
    }
}

/* An adapter's input: cells already, in whole pairs of vectors, and under dropout. */
INLINE void read_dropped(const Matrix *matrix, Block block, bool paired, Cell *cells,
                         int64_t stride) {
    uint32_t threshold = matrix->dropout.threshold;
    for (int64_t r = 0; r < block.rows; r++, cells += stride) {
        const Cell *from = (const Cell *)matrix_at(matrix, block.row + r, block.col).data;
        Bits counter = dropout_counter(&matrix->dropout, block.row + r, block.col);
        for (int64_t c = 0; c < block.cols; c += PAIRED_LANES, counter += LANES * NPP_GOLDEN) {
            UNROLLED for (int64_t i = 0; i < PAIRED_LANES; i += span_of(paired)) {
                int64_t at = cells_for(c + i, paired);
                vec_store(cells + at,
                          drop_cells(vec_load(from + at), counter, i, threshold, paired));
            }
        }
    }
}

INLINE void read_int8(const Matrix *matrix, Block block, bool paired, Cell *cells, int64_t stride) {
    for (int64_t r = 0; r < block.rows; r++) {
        const int8_t *codes =
            (const int8_t *)matrix->data + (block.row + r) * matrix->stride + block.col;
        float scale = ((const float *)matrix->scales)[block.row + r];
        Cell *to = cells + r * stride;
        for (int64_t c = 0; c < block.cols; c += span_of(paired), to += LANES) {
            vec_store(to, int8_cells(codes + c, scale, paired));
        }
    }
}

INLINE Vec decode_4bit(VecTable table, const uint8_t *codes, bool paired) {
#if HAS_BF16
    if (paired) {
        return pairs_lookup(pairs_round(table.parts[0], table.parts[0]), codes);
    }
#endif
    (void)paired;
    return vec_lookup(table, vec_nibbles(codes));
}

/* No vector straddles two scales here. */
INLINE void read_4bit(const Matrix *shared, Block block, bool paired, Cell *cells, int64_t stride) {
    const Matrix matrix = *shared; /* which the stores below cannot change */
    const uint8_t *codes = matrix.data;
    VecTable values = vec_table(npp_4bit_values(matrix.dtype));
    int64_t span = span_of(paired);
    for (int64_t r = 0; r < block.rows; r++) {
        int64_t index = (block.row + r) * matrix.stride + block.col, end = index + block.cols;
        Cell *to = cells + r * stride;
        while (index < end) {
            VecTable table = vec_table_scale(values, block_scale(&matrix, index));
            int64_t count = (index & (NPP_QUANT_BLOCK - 1)) == 0 && index + NPP_QUANT_BLOCK <= end
                                ? NPP_QUANT_BLOCK
                                : span;
            if (count == NPP_QUANT_BLOCK) {
                UNROLLED for (int64_t i = 0; i < NPP_QUANT_BLOCK; i += span, to += LANES) {
                    vec_store(to, decode_4bit(table, codes + (index >> 1) + i / 2, paired));
                }
            } else {
                vec_store(to, decode_4bit(table, codes + (index >> 1), paired));
                to += LANES;
            }
            index += count;
        }
    }
}

INLINE void read_block(const Matrix *matrix, Block block, bool paired, Cell *cells,
                       int64_t stride) {
    if (matrix->dropout.keys && matrix->dtype == cell_dtype(paired) &&
        block.cols % PAIRED_LANES == 0) {
        read_dropped(matrix, block, paired, cells, stride);
        return;
    }
    int64_t span = span_of(paired);
    Block whole = {block.row, block.col, block.rows, block.cols / span * span};
    if (npp_dtype_is_float(matrix->dtype) && block.cols % LANES == 0) {
        whole.cols = block.cols;
    }
    if (matrix->dtype == NPP_F32) {
        read_floats(matrix, NPP_F32, whole, paired, cells, stride);
    } else if (matrix->dtype == NPP_BF16) {
        read_floats(matrix, NPP_BF16, whole, paired, cells, stride);
    } else if (matrix->dtype == NPP_F16) {
        read_floats(matrix, NPP_F16, whole, paired, cells, stride);
    } else if (matrix->dtype == NPP_INT8) {
        read_int8(matrix, whole, paired, cells, stride);
    } else if (matrix->stride % span == 0 && block.col % span == 0) {
        read_4bit(matrix, whole, paired, cells, stride);
    } else {
        whole.cols = 0;
    }
    if (whole.cols < block.cols) {
        Block rest = {block.row, block.col + whole.cols, block.rows, block.cols - whole.cols};
        read_ragged(matrix, rest, paired, cells + cells_for(whole.cols, paired), stride);
    }
    npp_dropout_apply(&matrix->dropout, block, paired, cells, stride);
}

void npp_matrix_read(const Matrix *matrix, Block block, bool paired, Cell *cells, int64_t stride) {
    if (HAS_BF16 && paired) {
        read_block(matrix, block, true, cells, stride);
    } else {
        read_block(matrix, block, false, cells, stride);
    }
}
