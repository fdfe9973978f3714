/* The CUDA kernels as the device layer sees them: every op of ops.h, issued on one stream. */
#ifndef NPP_CUDA_KERNELS_H
#define NPP_CUDA_KERNELS_H

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include "error.h"
#include "ops.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One for each stream that computes. npp_cuda_init fills it, and nothing changes it later. */
typedef struct {
    cudaStream_t stream; /* the caller's */
    cublasLtHandle_t blas;
    int architecture; /* 10 * major + minor */
    int multiprocessors;
    int shared_bytes; /* the most that a block may opt in to */
} NppCudaContext;

/* For the current device. Also loads every kernel of ours: a load in mid-run waits for the device,
 * which may be waiting in NCCL for this very thread. After a failure nothing is left to destroy. */
bool npp_cuda_init(NppCudaContext *context, cudaStream_t stream, NppError *error);
/* With the context's device current. Harmless on a zeroed or already destroyed context. */
void npp_cuda_destroy(NppCudaContext *context);

/* The scratch that a launch needs, cuBLASLt's included. It makes no CUDA call, may run on any
 * thread at any time, and never shrinks as the counts of tokens and rows grow. */
size_t npp_cuda_workspace(const NppCudaContext *context, const NppLaunch *launch);

/* Issues the op on the stream, with the context's device current. It neither allocates on the
 * device nor waits for it. */
bool npp_cuda_launch(NppCudaContext *context, const NppLaunch *launch, NppError *error);

enum { NPP_CUDA_MOST_FUSED = 4 };

/* Of up to 32 launches in their order, those that can be issued now, as one: a bit for each, with
 * the first's always set. NULL stands for one that has been issued already. `is_passing` says that
 * nothing but the second launch reads the first one's result. */
uint32_t npp_cuda_find_fused(const NppLaunch *const *launches, int count, bool is_passing);
/* Issues two or more such launches, in the workspace of the first. */
bool npp_cuda_launch_fused(NppCudaContext *context, const NppLaunch *const *launches, int count,
                           NppError *error);

#ifdef __cplusplus
}
#endif

#endif
