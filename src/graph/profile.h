/* What each segment of a program does at its full capacity, for the cost model of placement. */
#ifndef NPP_PROFILE_H
#define NPP_PROFILE_H

#include "graph/program.h"

/* The kinds of work, each of which a device does at a rate of its own. */
typedef enum {
    NPP_WORK_PRODUCTS,  /* multiply-adds of large matrix products */
    NPP_WORK_WEIGHTS,   /* elements of their weights, which are read and laid out for each launch */
    NPP_WORK_THIN,      /* multiply-adds of products with one small size, such as an adapter's */
    NPP_WORK_ATTENTION, /* multiply-adds for each key that a query sees */
    NPP_WORK_ELEMENTS,  /* read or written in passes over activations */
    NPP_WORK_LAUNCHES,
    NPP_WORK_COUNT
} NppWork;

extern const char *const npp_work_names[NPP_WORK_COUNT];

typedef struct {
    double work[NPP_WORK_COUNT];
    size_t scratch_bytes;
} NppProfile;

NppProfile npp_profile_segment(const NppProgram *program, int segment);

/* The arithmetic of a launch's matrix products, two to a multiply-add. Attention's depends on its
 * `spans`, which are in host memory; it counts as none if they are NULL. */
double npp_profile_flops(const NppLaunch *launch, const NppView *spans);

#endif
