/* A thread that brings offloaded weights to a device while the device computes. The device's worker
 * asks for them, and later awaits them in the same order. */
#ifndef NPP_PREFETCHER_H
#define NPP_PREFETCHER_H

#include "device/offload.h"

/* How many weights may have been asked for and not yet awaited: a block's, and one more. */
enum { NPP_PREFETCH_DEPTH = 8 };

typedef struct NppPrefetcher NppPrefetcher;

NppPrefetcher *npp_prefetcher_new(NppUnit *unit, NppError *error);
/* Accepts NULL. */
void npp_prefetcher_free(NppPrefetcher *prefetcher);

/* `target` starts a block and has room for whole blocks. It is written once the work that has been
 * issued on the device so far is done, as that work may still use the memory. */
bool npp_prefetcher_ask(NppPrefetcher *prefetcher, void *target, const NppOffload *source,
                        NppError *error);
/* Returns when the oldest of the weights asked for has arrived. */
bool npp_prefetcher_await(NppPrefetcher *prefetcher, NppError *error);
/* Forgets what a run that has failed still asks for, and leaves nothing in flight. Accepts NULL. */
void npp_prefetcher_cancel(NppPrefetcher *prefetcher);

#endif
