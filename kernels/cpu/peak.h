/* The yardsticks for benchmarks. */
#ifndef NPP_CPU_PEAK_H
#define NPP_CPU_PEAK_H

#include "dtype.h"
#include "error.h"

/* oneDNN's best FLOP/s, over about `seconds`, for large products on all the cores that one CPU
 * device would use; 0 on failure. Where the processor has no arithmetic of the type `compute`, our
 * kernels widen it, and this is the rate for f32. Holds some tens of MiB while it runs. */
double npp_cpu_gemm_rate(NppDtype compute, double seconds, NppError *error);

/* The most bytes a second that those cores read from memory; 0 on failure. Holds 1 GiB. */
double npp_cpu_memory_rate(double seconds, NppError *error);

#endif
