/* Bytes that a device computes with but does not hold: they lie in host memory or in a spill file,
 * and prefetcher.h brings them over for each use. */
#ifndef NPP_OFFLOAD_H
#define NPP_OFFLOAD_H

#include "device/backend.h"

/* Direct reads of a file need their address, offset and length to be multiples of this. */
enum { NPP_BLOCK_BYTES = 4096 };

static inline size_t npp_whole_blocks(size_t bytes) {
    return (bytes + NPP_BLOCK_BYTES - 1) / NPP_BLOCK_BYTES * NPP_BLOCK_BYTES;
}

static inline char *npp_next_block(char *address) {
    return address + (npp_whole_blocks((uintptr_t)address) - (uintptr_t)address);
}

typedef struct NppOffload NppOffload;

/* Uninitialized. With a `folder` the bytes are in a file there, which has no name, so that it ends
 * with the process at the latest; otherwise they are in memory that `unit` can copy from. */
NppOffload *npp_offload_new(NppUnit *unit, const char *folder, size_t bytes, NppError *error);
/* Accepts NULL. */
void npp_offload_free(NppOffload *offload);

bool npp_offload_write(NppOffload *offload, size_t offset, const void *host, size_t bytes,
                       NppError *error);
bool npp_offload_read(const NppOffload *offload, size_t offset, void *host, size_t bytes,
                      NppError *error);

size_t npp_offload_bytes(const NppOffload *offload);
/* NULL if the bytes are in a file. */
const char *npp_offload_memory(const NppOffload *offload);
/* Reads whole blocks of a file past the page cache, which costs the processor no copy and pushes
 * nothing out of memory. Any thread may call it. */
bool npp_offload_read_blocks(const NppOffload *offload, size_t offset, void *host, size_t bytes,
                             NppError *error);

typedef struct {
    size_t bytes, peak_bytes;
} NppOffloadUse;

/* What all offloads hold, on disk or in host memory. */
NppOffloadUse *npp_offload_use(bool on_disk);

#endif
