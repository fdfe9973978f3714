/* Dense products by oneDNN, each on the calling thread alone. */
#ifndef NPP_CPU_ONEDNN_H
#define NPP_CPU_ONEDNN_H

#include "dtype.h"

/* c [rows, cols] (f32) = a b, or += a b. The operands are f32 or bf16; or else int8, and then c is
 * i32. Strides are in elements. Each new shape is compiled once, so callers should keep to few. */
typedef struct {
    int32_t dtype;
    int32_t rows, cols, depth;
    int32_t a_row_stride, a_depth_stride, b_depth_stride, b_col_stride, c_row_stride;
    int32_t accumulate;
} NppOnednnShape;

bool npp_onednn_multiply(const NppOnednnShape *shape, const void *a, const void *b, void *c);

/* Whether oneDNN will use AMX tiles for bf16 and int8. */
bool npp_onednn_has_amx(void);

/* Whether it will use AVX-512 VNNI or better. With less, its int8 sums can saturate. */
bool npp_onednn_has_vnni(void);

/* As "oneDNN 2.6.3". */
void npp_onednn_version(char *text, size_t size);

#endif
