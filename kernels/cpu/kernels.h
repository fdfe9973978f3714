/* The CPU's kernels as a device sees them: one table for each instruction set. */
#ifndef NPP_CPU_KERNELS_H
#define NPP_CPU_KERNELS_H

#include <stdatomic.h>

#include "codes.h"
#include "ops.h"
#include "team.h"

/* What a kernel runs on. */
typedef struct {
    NppTeam *team;
    bool onednn;               /* multiplies dense blocks, in place of our own tiles */
    atomic_bool onednn_failed; /* the one way in which a kernel can fail */
    NppCodeProduct *multiply_codes;
} NppCpu;

typedef void NppKernel(const NppLaunch *launch, NppCpu *cpu);

typedef struct {
    bool has_bf16; /* products in bf16 are not widened to f32 */
    struct {
        NppKernel *run;
        size_t (*workspace)(const NppLaunch *launch); /* NULL if it needs none */
    } ops[NPP_OP_COUNT];
} NppKernels;

typedef struct {
    const char *isa;
    const NppKernels *kernels;
    bool onednn;
    NppDtype compute; /* the fastest */
    NppCodeProduct *multiply_codes;
} NppCpuChoice;

/* The best that the processor supports, unless one of the NPP_CPU_ variables says otherwise. */
bool npp_cpu_choose(NppCpuChoice *choice, NppError *error);

#endif
