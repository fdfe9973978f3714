/* A quick 64-bit hash, by which ranks notice that they differ. */
#ifndef NPP_DIGEST_H
#define NPP_DIGEST_H

#include <stdint.h>

#define NPP_DIGEST_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t npp_digest_add(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return digest ^ digest >> 32;
}

#endif
