/* Bytes that are appended once and read in any order. A little is held in memory, and the rest in a
 * file with no name, which the system takes back however the process ends. */
#ifndef NPP_SPOOL_H
#define NPP_SPOOL_H

#include "error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct NppSpool NppSpool;

/* The file is made in `folder` once there are more than `memory` bytes. */
NppSpool *npp_spool_new(const char *folder, size_t memory, NppError *error);
void npp_spool_free(NppSpool *spool);

int64_t npp_spool_size(const NppSpool *spool);
bool npp_spool_append(NppSpool *spool, const void *bytes, size_t size, NppError *error);
/* The range must have been appended. */
bool npp_spool_read(const NppSpool *spool, int64_t offset, void *bytes, size_t size,
                    NppError *error);

#endif
