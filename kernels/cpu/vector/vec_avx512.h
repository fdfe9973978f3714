/* The AVX-512 part of vec.h. */
#include <immintrin.h>

enum { TILE_VECTORS = 4, PANEL_BYTES = 256 << 10 };

INLINE Vec vec_splat(float x) {
    return _mm512_set1_ps(x);
}

INLINE Vec vec_fma(Vec a, Vec b, Vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Vec vec_max(Vec a, Vec b) {
    return _mm512_max_ps(a, b);
}

INLINE Vec vec_min(Vec a, Vec b) {
    return _mm512_min_ps(a, b);
}

INLINE float vec_sum(Vec x) {
    return _mm512_reduce_add_ps(x);
}

INLINE float vec_greatest(Vec x) {
    return _mm512_reduce_max_ps(x);
}

INLINE Vec vec_sqrt(Vec x) {
    return _mm512_sqrt_ps(x);
}

INLINE Vec vec_ldexp(Vec x, Vec exponent) {
    return _mm512_scalef_ps(x, exponent);
}

INLINE Bits vec_from_u16(const void *data) {
    return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(data));
}

INLINE void vec_to_u16(void *data, Bits x) {
    _mm256_storeu_si256(data, _mm512_cvtepi32_epi16((__m512i)x));
}

INLINE Ints vec_from_i8(const void *data) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(data));
}

INLINE void vec_to_u8(void *data, Bits x) {
    _mm_storeu_si128(data, _mm512_cvtepi32_epi8((__m512i)x));
}

INLINE Vec vec_from_f16(const void *data) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(data));
}

INLINE void vec_to_f16(void *data, Vec x) {
    _mm256_storeu_si256(data, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Vec vec_lookup(VecTable table, Bits index) {
    return _mm512_permutexvar_ps((__m512i)index, table.parts[0]);
}

INLINE Bits vec_nibbles(const uint8_t *codes) {
    int32_t low, high;
    memcpy(&low, codes, sizeof low);
    memcpy(&high, codes + sizeof low, sizeof high);
    Bits words = (Bits)_mm512_mask_set1_epi32(_mm512_set1_epi32(low), 0xff00, high);
    return words >> (Bits){4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
}

/* Transposes the squares of four within each quarter of the vectors, and then the quarters. */
INLINE void vec_transpose(Vec rows[LANES]) {
    Vec next[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        next[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        next[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i % 4 / 2;
        rows[i] = _mm512_shuffle_ps(next[from], next[from + 2], 0x44);
        rows[i + 1] = _mm512_shuffle_ps(next[from], next[from + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < 8; i++) {
        int from = i / 4 * 8 + i % 4;
        next[from] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0x88);
        next[from + 4] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0xdd);
    }
    UNROLLED for (int i = 0; i < 8; i++) {
        rows[i] = _mm512_shuffle_f32x4(next[i], next[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(next[i], next[i + 8], 0xdd);
    }
}

#if HAS_BF16
/* These treat a vector as LANES pairs of bf16. */

INLINE Vec pairs_dot(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* The values of `first`, then those of `second`. */
INLINE Vec pairs_round(Vec first, Vec second) {
    return (Vec)_mm512_cvtne2ps_pbh(second, first);
}

/* Pair i is (even[i], odd[i]), from the first or the second half of two vectors of bf16. */
INLINE Vec pairs_zip(Vec even, Vec odd, int half) {
    Ints order = (vec_lanes() + half * LANES) * 0x10001 + (32 << 16);
    return (Vec)_mm512_permutex2var_epi16((__m512i)even, (__m512i)order, (__m512i)odd);
}

/* Likewise, from two arrays of bf16. */
INLINE Vec pairs_interleave(const void *even, const void *odd) {
    return pairs_zip((Vec)_mm512_castsi256_si512(_mm256_loadu_si256(even)),
                     (Vec)_mm512_castsi256_si512(_mm256_loadu_si256(odd)), 0);
}

/* Likewise, from two vectors of f32. */
INLINE Vec pairs_round_interleave(Vec even, Vec odd) {
    Ints order = vec_lanes() * 0x10001 + (LANES << 16);
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pairs_round(even, odd));
}

/* Decodes PAIRED_LANES 4-bit codes. `table` holds its 16 values twice, so an index's fifth bit is
 * free. */
INLINE Vec pairs_lookup(Vec table, const uint8_t *codes) {
    __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)codes));
    __m512i words = _mm512_shuffle_epi8(bytes, (__m512i)(vec_lanes() * 0x1010101));
    return (Vec)_mm512_permutexvar_epi16(_mm512_srlv_epi16(words, _mm512_set1_epi32(4)),
                                         (__m512i)table);
}
#endif
