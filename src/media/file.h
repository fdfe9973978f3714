/* Opening a file of pictures or sound. Here and in the rest of src/media, a message does not name
 * the file: the caller does, with its row. */
#ifndef NPP_MEDIA_FILE_H
#define NPP_MEDIA_FILE_H

#include "error.h"

#include <stdint.h>

typedef struct {
    FILE *stream; /* at its start; the caller closes it */
    uint8_t start[32];
} NppMediaFile;

/* Refuses what is empty, too large, or not a plain file. */
bool npp_media_open(const char *path, NppMediaFile *file, NppError *error);
/* What a file that we cannot read seems to be, as in "a WebP image". */
const char *npp_media_guess(const NppMediaFile *file);
/* The CRC-32 of its bytes. */
bool npp_media_checksum(const char *path, uint32_t *checksum, NppError *error);

#endif
