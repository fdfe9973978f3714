/* Reads the bytes of a file, or of one member of a zip archive, in order from some offset. */
#ifndef NPP_READER_H
#define NPP_READER_H

#include "error.h"

#include <stdint.h>

typedef struct NppReader NppReader;

/* `member` is NULL for the file itself. Messages name the file. */
NppReader *npp_reader_open(const char *path, const char *member, int64_t offset, NppError *error);
/* Fails if fewer bytes are left. A member that is read whole is checked against its CRC. */
bool npp_reader_read(NppReader *reader, void *target, size_t bytes, NppError *error);
/* Accepts NULL. */
void npp_reader_close(NppReader *reader);

typedef struct zip NppZip;

NppZip *npp_zip_open(const char *path, NppError *error);
/* The name and the uncompressed size of a member, counted from 0; NULL after the last. */
const char *npp_zip_member(NppZip *zip, uint64_t index, uint64_t *bytes);
void npp_zip_close(NppZip *zip);

#endif
