/* The cores that the process may use, and how devices divide them. The topology is read once. */
#ifndef NPP_CPU_CORES_H
#define NPP_CPU_CORES_H

#include "error.h"

/* A run of places (cores, or hardware threads when `by_thread`) and the threads to put on them. */
typedef struct {
    int first, places, threads;
    bool by_thread;
} NppCores;

/* Must have succeeded before the functions below are called. Any thread may call any of them. */
bool npp_cores_load(NppError *error);

int npp_cores_numa_nodes(void);
const char *npp_cores_model(void);

/* The share of device `index` among `count`. */
NppCores npp_cores_share(int index, int count);

/* Keeps one of `count` shares, and leaves the rest to other processes. Only before any device is
 * open, and with no other thread calling. */
bool npp_cores_divide(int index, int count, NppError *error);

/* Binds the calling thread, which is number `thread` of the share. */
void npp_cores_bind(NppCores cores, int thread);

#endif
