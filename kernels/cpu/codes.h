/* Exact products of int8 codes. Their instructions do not follow the sets of vector/, so they are
 * chosen apart. Every way gives the same integers. */
#ifndef NPP_CPU_CODES_H
#define NPP_CPU_CODES_H

#include "dtype.h"
#include "error.h"

enum { NPP_CODE_ROW_UNIT = 32, NPP_CODE_COL_UNIT = 16, NPP_CODE_DEPTH_UNIT = 64 };

/* sums [rows, cols] = a [rows, depth] b', all dense. `cols` and `depth` are whole units, and `a`
 * and `sums` have room for whole units of rows. No code of `a` is -128. */
typedef struct {
    const int8_t *a, *b;
    const int32_t *a_totals; /* of each row */
    int32_t *sums;
    int64_t rows, cols, depth;
} NppCodes;

/* Runs on the calling thread. Only oneDNN can fail. */
typedef bool NppCodeProduct(const NppCodes *codes);

/* The best for vectors of up to `bits`, unless NPP_CPU_INT8 says otherwise. */
NppCodeProduct *npp_codes_choose(int bits, bool prefers_onednn, NppError *error);

#endif
