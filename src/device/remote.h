/* A device of another rank, as in "cuda:1@3". Tensors are declared on it and programs compiled for
 * it as for any other, but its memory and its work are its owner's. */
#ifndef NPP_REMOTE_H
#define NPP_REMOTE_H

#include "device/backend.h"

/* Notes what a rank has said of a device: `unit` with no back end, and a GPU's architecture, or 0
 * for the CPU, all of whose devices are alike. */
bool npp_remote_introduce(int rank, const NppUnit *unit, int architecture, NppError *error);
/* The unit's back end closes it. */
NppUnit *npp_remote_open(int rank, const char *kind, int index, NppError *error);

#endif
