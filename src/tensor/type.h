/* The type of a tensor: its element type and its shape. */
#ifndef NPP_TYPE_H
#define NPP_TYPE_H

#include "error.h"
#include "ops.h"

enum { NPP_MAX_RANK = 6, NPP_MAX_EXTENTS = 32 };

/* In a graph, a size may differ between micro-batches: the count of tokens, say. Such a dimension
 * names an extent of the graph, and `size` is the most that it can be. */
typedef struct {
    int64_t size;
    int extent; /* from 1; 0 if the size is fixed */
} NppDim;

typedef struct {
    NppDtype dtype;
    int rank;
    NppDim dims[NPP_MAX_RANK];
} NppType;

/* NULL-terminated, in the order of NppDtype. */
extern const char *const npp_dtype_names[];

static inline bool npp_dim_equal(NppDim a, NppDim b) {
    return a.size == b.size && a.extent == b.extent;
}

static inline bool npp_dim_is_one(NppDim dim) {
    return dim.size == 1 && !dim.extent;
}

/* The last dimension; 1 for a scalar. */
NppDim npp_type_cols(const NppType *type);
bool npp_type_same_shape(const NppType *a, const NppType *b);
bool npp_type_same_count(const NppType *a, const NppType *b);
/* Refuses negative and absurd sizes, and a quantized type that is not a fixed matrix. */
bool npp_type_check(const NppType *type, NppError *error);

/* How a kernel sees the type, with no data. `extents` holds the sizes of this micro-batch, indexed
 * by extent; NULL stands for the largest. */
NppView npp_type_view(const NppType *type, const int64_t *extents);
size_t npp_type_bytes(const NppType *type, const int64_t *extents);

#endif
