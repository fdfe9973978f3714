/* The scratch that the CUDA kernels take, worked out with no CUDA, so that any build can plan for a
 * GPU. It restates what the ops in kernels/cuda ask of their Call; tests/cuda/plan_spec.lua holds
 * the two equal on every op case. */
#ifndef NPP_GPU_SCRATCH_H
#define NPP_GPU_SCRATCH_H

#include "ops.h"

/* `architecture` is 10 * major + minor. */
size_t npp_gpu_scratch(int architecture, const NppLaunch *launch);

#endif
