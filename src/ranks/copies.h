/* Copies between tensors of different ranks. All ranks go through one list, in order, and each does
 * its own ends; so those that share no rank go at the same time, and none can deadlock. */
#ifndef NPP_COPIES_H
#define NPP_COPIES_H

#include "tensor/tensor.h"

/* Two tensors of one size, neither offloaded. */
typedef struct {
    NppTensor *target;
    const NppTensor *source;
} NppCopy;

/* Does all that can be refused or must be allocated. It talks to nobody. */
bool npp_copies_prepare(const NppCopy *copies, int count, NppError *error);
/* Once all ranks have prepared the same list. */
bool npp_copies_make(const NppCopy *copies, int count, NppError *error);

#endif
