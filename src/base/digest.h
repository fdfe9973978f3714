/* A quick 64-bit hash (FNV-1a), by which ranks notice that they differ. */
#ifndef NPP_DIGEST_H
#define NPP_DIGEST_H

#include <stddef.h>
#include <stdint.h>

#define NPP_DIGEST_START UINT64_C(0xcbf29ce484222325)

static inline uint64_t npp_digest(uint64_t digest, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        digest = (digest ^ ((const unsigned char *)data)[i]) * UINT64_C(0x100000001b3);
    }
    return digest;
}

#endif
