/* Reads blocks of a matrix of any type, quantized or under dropout, as the operand of a product.
 *
 * Operands are made of cells of 32 bits: one f32, or when `paired`, two bf16 that are neighbours in
 * the dimension being summed. Only HAS_BF16 builds pair. */
#ifndef NPP_CPU_MATRIX_H
#define NPP_CPU_MATRIX_H

#include "ops.h"
#include "quant.h"
#include "random.h"
#include "vec.h"

typedef float Cell;

typedef struct {
    int64_t row, col, rows, cols;
} Block;

/* Says which elements are zeroed. Whoever uses it also applies `gain`, where that is cheapest. */
typedef struct {
    const uint32_t *keys; /* one a row; NULL without dropout */
    uint32_t salt, head, threshold;
    float gain;
} Dropout;

typedef struct {
    const void *data;
    NppDtype dtype;
    int64_t stride; /* elements from row to row */
    Dropout dropout;
    /* The other parts of a quantized matrix. */
    const void *scales;
    const float *nested_scales, *nested_map;
    float nested_offset;
    size_t first_block; /* the number of scales[0] among those under nested_scales */
} Matrix;

#define npp_matrix_of PER_ISA(npp_matrix_of)
#define npp_matrix_from PER_ISA(npp_matrix_from)
#define npp_matrix_read PER_ISA(npp_matrix_read)
#define npp_dropout_of PER_ISA(npp_dropout_of)
#define npp_dropout_apply PER_ISA(npp_dropout_apply)

Matrix npp_matrix_of(const NppView *view);
/* The rows from `row` on. In a 4-bit matrix that row starts a block. */
Matrix npp_matrix_from(Matrix matrix, int64_t row);

/* Writes each row of the block as whole vectors of cells, padded with zeros, `stride` cells apart.
 * Under dropout the block starts at an even column. */
void npp_matrix_read(const Matrix *matrix, Block block, bool paired, Cell *cells, int64_t stride);

Dropout npp_dropout_of(const NppAttrs *attrs, const NppView *keys);

/* Zeroes the dropped elements of a block that is laid out as npp_matrix_read leaves it. */
void npp_dropout_apply(const Dropout *dropout, Block block, bool paired, Cell *cells,
                       int64_t stride);

/* npp_mix on each lane. */
INLINE Bits vec_mix(Bits x) {
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
}

/* Mixed, this gives 16 random bits for each of the PAIRED_LANES columns from `col` on. It goes up
 * by NPP_GOLDEN for every two columns. */
INLINE Bits dropout_counter(const Dropout *dropout, int64_t row, int64_t col) {
    uint32_t stream = npp_dropout_stream(dropout->keys[row], dropout->salt, dropout->head);
    return (Bits)vec_lanes() * NPP_GOLDEN + (stream + (uint32_t)(col >> 1) * NPP_GOLDEN);
}

/* Zeroes the lanes of x that the first or the second half of `random` drops. */
INLINE Vec vec_drop(Vec x, Bits random, int half, uint32_t threshold) {
#if LANES == 16
    __mmask32 keeps = _mm512_cmpge_epu16_mask((__m512i)random, _mm512_set1_epi16((short)threshold));
    return _mm512_maskz_mov_ps((__mmask16)(half ? _kshiftri_mask32(keeps, LANES) : keeps), x);
#else
    Ints drops =
        (Ints)vec_from_u16((const uint16_t *)&random + (half ? LANES : 0)) < (int32_t)threshold;
    return vec_select(drops, vec_zero(), x);
#endif
}

/* Likewise for the vector of cells at column `col` of a row whose counter starts at column 0. */
INLINE Vec drop_cells(Vec cells, Bits counter, int64_t col, uint32_t threshold, bool paired) {
    typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
    Bits random = vec_mix(counter + (uint32_t)col / PAIRED_LANES * LANES * NPP_GOLDEN);
    return HAS_BF16 && paired
               ? (Vec)((Halves)cells & (Halves)((Halves)random >= (uint16_t)threshold))
               : vec_drop(cells, random, (col & LANES) != 0, threshold);
}

INLINE bool is_paired(NppDtype compute) {
    return HAS_BF16 && compute == NPP_BF16;
}

INLINE NppDtype cell_dtype(bool paired) {
    return paired ? NPP_BF16 : NPP_F32;
}

INLINE int64_t cells_for(int64_t elements, bool paired) {
    return paired ? (elements + 1) >> 1 : elements;
}

/* The elements in one vector of cells. */
INLINE int64_t span_of(bool paired) {
    return paired ? PAIRED_LANES : LANES;
}

/* Unless paired, `second` is left out. */
INLINE Vec to_cells(Vec first, Vec second, bool paired) {
#if HAS_BF16
    if (paired) {
        return pairs_round(first, second);
    }
#endif
    (void)second, (void)paired;
    return first;
}

INLINE Vec float_cells(Cursor row, int64_t col, bool paired) {
    if (paired && row.dtype == NPP_BF16) {
        return vec_load(row.data + 2 * col);
    }
    return to_cells(vec_read_whole(row, col), vec_read_whole(row, paired ? col + LANES : col),
                    paired);
}

INLINE Vec int8_cells(const int8_t *codes, float scale, bool paired) {
    Vec first = vec_from_ints(vec_from_i8(codes));
    Vec second = paired ? vec_from_ints(vec_from_i8(codes + LANES)) : first;
    return to_cells(first * scale * NPP_INT8_STEP, second * scale * NPP_INT8_STEP, paired);
}

/* Whether the matrix can be an operand as it stands. */
INLINE bool holds_cells(const Matrix *matrix, bool paired) {
    return matrix->dtype == cell_dtype(paired) && !matrix->dropout.keys;
}

INLINE int64_t element_bits(NppDtype dtype) {
    return dtype == NPP_INT8 ? 8 : npp_dtype_is_quantized(dtype) ? 4 : 8 * element_bytes(dtype);
}

INLINE Matrix f32_matrix(const float *data, int64_t stride) {
    return (Matrix){.data = data, .dtype = NPP_F32, .stride = stride};
}

INLINE Cursor matrix_at(const Matrix *matrix, int64_t row, int64_t col) {
    return cursor_at(matrix->data, matrix->dtype, row * matrix->stride + col);
}

/* The scale of the 4-bit block that holds element `index` of the flattened matrix. */
INLINE float block_scale(const Matrix *matrix, int64_t index) {
    size_t block = (size_t)index / NPP_QUANT_BLOCK;
    if (!npp_dtype_is_nested(matrix->dtype)) {
        return ((const float *)matrix->scales)[block];
    }
    return npp_nested_value(matrix->nested_map[((const uint8_t *)matrix->scales)[block]],
                            matrix->nested_scales[(matrix->first_block + block) / NPP_NESTED_BLOCK],
                            matrix->nested_offset);
}

#endif
