/* Counter-based dropout. Every token carries a key made from (seed, step, row, position) and every
 * dropout site a salt, so a mask depends on neither the device nor the micro-batch. */
#ifndef NPP_RANDOM_H
#define NPP_RANDOM_H

#include "dtype.h"

#include <math.h>

#define NPP_GOLDEN 0x9e3779b9U

/* MurmurHash3's 32-bit finalizer. */
NPP_INLINE uint32_t npp_mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
}

/* The random stream of one token at one site. `head` is 0 outside attention. */
NPP_INLINE uint32_t npp_dropout_stream(uint32_t key, uint32_t salt, uint32_t head) {
    return npp_mix(key ^ npp_mix(salt + head * NPP_GOLDEN));
}

/* An element is dropped when its 16 random bits are below this. */
NPP_INLINE uint32_t npp_dropout_threshold(float probability) {
    return (uint32_t)(probability * 65536.0F);
}

/* One hash serves two neighbouring columns: the even one takes its low half. */
NPP_INLINE bool npp_dropout_keeps(uint32_t stream, uint32_t column, uint32_t threshold) {
    uint32_t bits = npp_mix(stream + (column >> 1) * NPP_GOLDEN);
    return ((column & 1 ? bits >> 16 : bits) & 0xffffU) >= threshold;
}

/* A number strictly between 0 and 1. */
NPP_INLINE float npp_noise(uint32_t stream, uint32_t column) {
    return ((float)(npp_mix(stream + column * NPP_GOLDEN) >> 9) + 0.5F) * (1.0F / (1 << 23));
}

/* A token's luck in the draw that has the key (low, high). */
NPP_INLINE uint32_t npp_luck(uint32_t id, uint32_t low, uint32_t high) {
    return npp_mix(npp_mix(id ^ low) + high);
}

/* What that luck adds to its logit. The least lucks add most, and f32 holds them exactly. */
NPP_INLINE float npp_gumbel(uint32_t luck) {
    return -logf(-log1pf(-fminf(((float)luck + 0.5F) * 0x1p-32F, 1 - 0x1p-24F)));
}

/* The key of a token at one of the experts that it goes to. */
NPP_INLINE uint32_t npp_expert_key(uint32_t key, uint32_t expert) {
    return npp_mix(key + expert * NPP_GOLDEN);
}

#endif
