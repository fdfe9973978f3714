/* Elementary functions on vectors, each within a few units of the last place. */
#ifndef NPP_CPU_FUNCTIONS_H
#define NPP_CPU_FUNCTIONS_H

#include "vec.h"

/* Adding this to a float below 2^22 rounds it to a whole number, which the sum's low bits hold. */
#define ROUNDING_SHIFT 0x1.8p23F
#define LOG2_E 1.44269504F

/* Highest power first. */
INLINE Vec vec_polynomial(Vec x, const float *coefficients, int count) {
    Vec sum = vec_splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) {
        sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    }
    return sum;
}

/* For x up to 89. Results that would be subnormal are 0, which spares later products their cost. */
INLINE Vec vec_exp_bounded(Vec x) {
    static const float series[] = {
        1.3814613e-3F, 8.3687099e-3F, 4.1668389e-2F, 1.6666521e-1F, 4.9999994e-1F, 1, 1};
    Vec exponent = vec_fma(x, vec_splat(LOG2_E), vec_splat(ROUNDING_SHIFT)) - ROUNDING_SHIFT;
    /* ln 2 in two parts, the first so short that its multiples are exact. */
    Vec rest = vec_fma(exponent, vec_splat(-0.693359375F), x);
    rest = vec_fma(exponent, vec_splat(2.12194440e-4F), rest);
    return vec_select(x < -87.3F, vec_zero(), vec_ldexp(vec_polynomial(rest, series, 7), exponent));
}

/* A quicker vec_exp_bounded, for x up to 88 and a result that will be rounded to bf16. Its relative
 * error is about 3e-6. */
INLINE Vec vec_exp_coarse(Vec x) {
    static const float fit[] = {9.582898e-3F, 5.590654e-2F, 2.4024099e-1F, 6.931242e-1F, 1};
    x *= LOG2_E;
    Vec exponent = x + ROUNDING_SHIFT - ROUNDING_SHIFT;
    Vec power = vec_polynomial(x - exponent, fit, 5);
#if LANES == 16
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, vec_splat(-126), _CMP_NLT_UQ), power,
                                  exponent);
#else
    return vec_select(x < -126, vec_zero(), vec_ldexp(power, exponent));
#endif
}

INLINE Vec vec_exp(Vec x) {
    return vec_exp_bounded(vec_min(vec_splat(89), x));
}

INLINE Vec vec_sigmoid(Vec x) {
    return 1 / (1 + vec_exp(-x));
}

INLINE Vec vec_tanh(Vec x) {
    static const float series[] = {-1382.0F / 155925, 62.0F / 2835, -17.0F / 315,
                                   2.0F / 15,         -1.0F / 3,    1};
    return vec_select(vec_abs(x) < 0.3F, x * vec_polynomial(x * x, series, 6),
                      1 - 2 / (1 + vec_exp(2 * x)));
}

/* The standard normal distribution function, from a Chebyshev fit of erfc whose relative error is
 * under 1.2e-7 (Numerical Recipes, 6.2). */
INLINE Vec vec_normal_cdf(Vec x) {
    static const float fit[] = {0.17087277F, -0.82215223F, 1.48851587F, -1.13520398F,
                                0.27886807F, -0.18628806F, 0.09678418F, 0.37409196F,
                                1.00002368F, -1.26551223F};
    Vec z = vec_abs(x) * 0.707106781F, t = 2 / (2 + z);
    Vec tail = 0.5F * t * vec_exp_bounded(vec_fma(-z, z, vec_polynomial(t, fit, 10)));
    return vec_select(x < 0, tail, 1 - tail);
}

/* For functions that no model spends time in. */
INLINE Vec vec_each(float (*function)(float), Vec x) {
    for (int i = 0; i < LANES; i++) {
        x[i] = function(x[i]);
    }
    return x;
}

#endif
