/* A text file as a stream of UTF-8 whose lines end in "\n". It may be gzipped, and may be a pipe.
 * Messages leave it to the caller to name the file. */
#ifndef NPP_INPUT_H
#define NPP_INPUT_H

#include "error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct NppInput NppInput;

/* `encoding` is one of iconv's, or NULL for UTF-8 (or UTF-16, after its byte order mark). */
NppInput *npp_input_open(const char *path, const char *encoding, NppError *error);
void npp_input_free(NppInput *input);

/* The next piece, which lasts until the next call; `size` is 0 at the end. NULL on failure. */
const char *npp_input_read(NppInput *input, size_t *size, NppError *error);
/* How many of the file's own bytes have been read. */
int64_t npp_input_position(NppInput *input);

#endif
