/* The rows of a Parquet file, as JSON, by libduckdb. That library is optional, and is opened at the
 * first use. Messages leave it to the caller to name the file. */
#ifndef NPP_PARQUET_H
#define NPP_PARQUET_H

#include "error.h"

#include <stddef.h>

typedef struct NppParquet NppParquet;

/* `library` is libduckdb's path or name, and `pattern` the file's path as DuckDB's glob. */
NppParquet *npp_parquet_open(const char *library, const char *pattern, NppError *error);
void npp_parquet_free(NppParquet *parquet);

/* The next row, which lasts until the next call; `size` is 0 at the end. NULL on failure. */
const char *npp_parquet_read(NppParquet *parquet, size_t *size, NppError *error);

#endif
