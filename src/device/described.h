/* A GPU that is only described, as in "cuda:3@sm75". Steps can be compiled and planned for it, on
 * any machine and in any build; it holds nothing and runs nothing. */
#ifndef NPP_DESCRIBED_H
#define NPP_DESCRIBED_H

#include "device/backend.h"

/* Whether a device's name is that of a described GPU. */
bool npp_described_is(const char *name);
/* The unit's back end closes it. */
NppUnit *npp_described_open(const char *name, NppError *error);

#endif
