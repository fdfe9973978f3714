/* The codes and rounding rules of bitsandbytes (the portable kernels of 0.51), for every back end.
 *
 * Each product, quotient and sum here is one correctly rounded f32 operation: none may be fused or
 * approximated. Weights are widened to f32 first; for int8 they are rounded to f16 before that. */
#ifndef NPP_QUANT_H
#define NPP_QUANT_H

#include <math.h>

#include "dtype.h"

/* A product that the compiler will not fuse into a later sum. Host code is built without
 * contraction. */
NPP_INLINE float npp_quant_product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
}

/* One step towards the scale of a row or block, starting from 0. A NaN stays. */
NPP_INLINE float npp_quant_absmax(float absmax, float weight) {
    return fabsf(weight) > absmax || weight != weight ? fabsf(weight) : absmax;
}

/* ---- int8 ---- */

NPP_INLINE float npp_int8_multiplier(float absmax) {
    return npp_quant_product(1.0F / absmax, 127.0F);
}

NPP_INLINE int8_t npp_int8_code(float weight, float multiplier) {
    float scaled = npp_quant_product(weight, multiplier); /* NaN in a row of zeros */
    return (int8_t)(scaled == scaled ? rintf(scaled) : 0.0F);
}

#define NPP_INT8_STEP (1.0F / 127.0F)
/* What the reference scales a product of codes by. It is 1 / 127^2 to within 2e-5 of itself. */
#define NPP_INT8_SQUARED_STEP 6.200124e-05F

enum { NPP_INT8_MOST_DEPTH = 1 << 17 }; /* products of codes whose sum is sure to fit in i32 */

NPP_INLINE float npp_int8_value(int8_t code, float scale) {
    return npp_quant_product((float)code * scale, NPP_INT8_STEP);
}

/* ---- Blocks, of weights or of scales. The last one is short if it has fewer than the others. ----
 */

#define NPP_LEAST_SCALE 1e-38F

/* The scale that is stored for a block. */
NPP_INLINE float npp_block_scale(float absmax, bool is_short) {
    return is_short && absmax < NPP_LEAST_SCALE ? NPP_LEAST_SCALE : absmax;
}

NPP_INLINE float npp_block_inverse(float scale) {
    return 1.0F / (scale < NPP_LEAST_SCALE ? NPP_LEAST_SCALE : scale);
}

/* A value brought into [-1, 1]. The reference divides in a short block only. */
NPP_INLINE float npp_block_normalize(float value, float scale, bool is_short) {
    return is_short ? value / scale : npp_quant_product(value, npp_block_inverse(scale));
}

/* ---- 4-bit ---- */

NPP_INLINE bool npp_dtype_is_fp4(NppDtype dtype) {
    return dtype == NPP_FP4 || dtype == NPP_FP4_DOUBLE;
}

/* The values of the 16 codes. */
NPP_INLINE const float *npp_4bit_values(NppDtype dtype) {
    static const float nf4[16] = {-1.0F,         -0.696192801F, -0.525073051F,  -0.394917488F,
                                  -0.284441382F, -0.184773430F, -0.0910500363F, 0.0F,
                                  0.0795802996F, 0.160930201F,  0.246112302F,   0.337915242F,
                                  0.440709829F,  0.562617004F,  0.722956836F,   1.0F};
    static const float fp4[16] = {0.0F,      1.0F / 192, 2.0F / 3,  1.0F,        1.0F / 3,  0.5F,
                                  1.0F / 6,  0.25F,      0.0F,      -1.0F / 192, -2.0F / 3, -1.0F,
                                  -1.0F / 3, -0.5F,      -1.0F / 6, -0.25F};
    return npp_dtype_is_fp4(dtype) ? fp4 : nf4;
}

/* The f32 midpoints between the sorted values. A weight's rank is how many of them it exceeds. */
NPP_INLINE const float *npp_4bit_bounds(NppDtype dtype) {
    static const float nf4[16] = {-0.8480964F, -0.6106329F,  -0.45999527F,  -0.33967942F,
                                  -0.2346074F, -0.13791174F, -0.045525018F, 0.03979015F,
                                  0.12025525F, 0.20352125F,  0.29201376F,   0.38931254F,
                                  0.50166345F, 0.6427869F,   0.86147845F,   INFINITY};
    static const float fp4[16] = {-0.8333334F,   -0.5833334F, -0.4166667F,    -0.2916667F,
                                  -0.20833334F,  -0.0859375F, -0.0026041667F, 0.0F,
                                  0.0026041667F, 0.0859375F,  0.20833334F,    0.2916667F,
                                  0.4166667F,    0.5833334F,  0.8333334F,     INFINITY};
    return npp_dtype_is_fp4(dtype) ? fp4 : nf4;
}

NPP_INLINE unsigned npp_4bit_code_of_rank(NppDtype dtype, unsigned rank) {
    const uint64_t fp4_codes = 0x3254761809efcdabULL; /* a nibble a rank, from the lowest up */
    return npp_dtype_is_fp4(dtype) ? (unsigned)(fp4_codes >> 4 * rank) & 15U : rank;
}

/* After an odd count of weights, the spare nibble holds the code of 0. */
NPP_INLINE unsigned npp_4bit_code(NppDtype dtype, float normalized) {
    const float *bounds = npp_4bit_bounds(dtype);
    unsigned rank = 0;
    for (unsigned step = 8; step > 0; step /= 2) {
        rank += normalized > bounds[rank + step - 1] ? step : 0;
    }
    return npp_4bit_code_of_rank(dtype, rank);
}

/* ---- Double quantization: scales less their mean, in blocks of NPP_NESTED_BLOCK ---- */

/* Entry `code` of the "dynamic" map, which rises from -0.993 to 1. */
NPP_INLINE float npp_nested_map(unsigned code) {
    static const float upper[129] = {0.0F,           5.5000004e-07F, 3.2500002e-06F,
                                     7.75e-06F,      2.1249998e-05F, 4.375e-05F,
                                     6.625e-05F,     8.875e-05F,     1.5625001e-04F,
                                     2.6875004e-04F, 3.8125002e-04F, 4.9375003e-04F,
                                     6.062501e-04F,  7.1875006e-04F, 8.3125e-04F,
                                     9.437501e-04F,  1.2812499e-03F, 1.84375e-03F,
                                     2.40625e-03F,   2.96875e-03F,   3.5312497e-03F,
                                     4.09375e-03F,   4.6562497e-03F, 5.2187503e-03F,
                                     5.78125e-03F,   6.34375e-03F,   6.90625e-03F,
                                     7.46875e-03F,   8.03125e-03F,   8.59375e-03F,
                                     9.156249e-03F,  9.71875e-03F,   0.01140625F,
                                     0.01421875F,    0.01703125F,    0.019843752F,
                                     0.02265625F,    0.02546875F,    0.028281251F,
                                     0.03109375F,    0.03390625F,    0.036718752F,
                                     0.03953125F,    0.042343747F,   0.04515625F,
                                     0.04796875F,    0.05078125F,    0.05359375F,
                                     0.05640625F,    0.059218753F,   0.06203125F,
                                     0.06484375F,    0.067656256F,   0.070468746F,
                                     0.07328125F,    0.07609375F,    0.07890625F,
                                     0.08171876F,    0.08453125F,    0.08734375F,
                                     0.09015625F,    0.092968754F,   0.09578126F,
                                     0.09859375F,    0.107031256F,   0.12109375F,
                                     0.13515624F,    0.14921875F,    0.16328125F,
                                     0.17734376F,    0.19140625F,    0.20546874F,
                                     0.21953125F,    0.23359375F,    0.24765624F,
                                     0.26171875F,    0.27578127F,    0.28984374F,
                                     0.30390626F,    0.31796873F,    0.33203125F,
                                     0.34609374F,    0.36015624F,    0.37421876F,
                                     0.38828123F,    0.40234375F,    0.41640624F,
                                     0.43046874F,    0.44453126F,    0.45859373F,
                                     0.47265625F,    0.4867187F,     0.50078124F,
                                     0.5148437F,     0.5289062F,     0.54296875F,
                                     0.5570313F,     0.5710938F,     0.58515626F,
                                     0.5992187F,     0.61328125F,    0.6273438F,
                                     0.6414063F,     0.65546876F,    0.6695312F,
                                     0.68359375F,    0.6976563F,     0.7117188F,
                                     0.72578126F,    0.7398437F,     0.75390625F,
                                     0.7679688F,     0.78203124F,    0.79609376F,
                                     0.8101562F,     0.82421875F,    0.8382813F,
                                     0.85234374F,    0.86640626F,    0.8804687F,
                                     0.89453125F,    0.9085938F,     0.92265624F,
                                     0.93671876F,    0.9507812F,     0.96484375F,
                                     0.9789063F,     0.99296874F,    1.0F};
    return code >= 127 ? upper[code - 127] : -upper[127 - code];
}

NPP_INLINE uint8_t npp_nested_code(float normalized) {
    unsigned code = 0;
    for (unsigned step = 128; step > 0; step /= 2) {
        float bound = (npp_nested_map(code + step - 1) + npp_nested_map(code + step)) / 2;
        code += normalized > bound ? step : 0;
    }
    return (uint8_t)code;
}

NPP_INLINE float npp_nested_value(float mapped, float nested_scale, float offset) {
    return npp_quant_product(mapped, nested_scale) + offset;
}

/* The mean of the scales is summed in the order that PyTorch uses on one x86 thread, so that its
 * last bit agrees: in 32 interleaved lanes, each a cascade of four running sums. */
enum { NPP_MEAN_LANES = 32 };

NPP_INLINE float npp_mean_lane(const float *values, size_t count, unsigned lane) {
    size_t lanes = count < 8 ? 4 : NPP_MEAN_LANES;
    size_t length = lane < lanes ? count / lanes : 0;
    unsigned bits = 0;
    while (((size_t)1 << bits) < length) {
        bits++;
    }
    unsigned power = bits / 4 > 4 ? bits / 4 : 4;
    float sums[4] = {0, 0, 0, 0};
    for (size_t i = 1; i <= length; i++) {
        sums[0] += values[(i - 1) * lanes + lane];
        for (unsigned level = 1; level < 4 && !(i & (((size_t)1 << level * power) - 1)); level++) {
            sums[level] += sums[level - 1];
            sums[level - 1] = 0;
        }
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* lane_sums[i] is npp_mean_lane(values, count, i). */
NPP_INLINE float npp_mean_finish(const float *values, size_t count, const float *lane_sums) {
    size_t width = count < 8 ? 1 : 8;
    size_t whole = count / width * width;
    float total = 0;
    for (size_t i = whole; i < count; i++) {
        total += values[i];
    }
    for (size_t lane = 0; lane < width; lane++) {
        float sum = lane_sums[lane];
        for (size_t i = count / (4 * width) * (4 * width); i < whole; i += width) {
            sum += values[i + lane];
        }
        for (size_t group = 1; group < 4; group++) {
            sum += lane_sums[group * width + lane];
        }
        total += sum;
    }
    return total / (float)count;
}

#endif
