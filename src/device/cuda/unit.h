/* One open GPU, as the files of the CUDA plug-in share it.
 *
 * Kernels, `write` and `read` run on the compute stream. Sends run on the copy stream, each behind
 * the compute work issued before it, so a transfer overlaps the kernels that follow it. Offloaded
 * weights arrive on the upload stream. Tasks that are set aside have a stream too, which the
 * compute stream has joined by the end of their list.
 *
 * A thread's current device starts as GPU 0, and nearly any call would give that GPU a context. So
 * every entry point begins with npp_cuda_select. */
#ifndef NPP_CUDA_UNIT_H
#define NPP_CUDA_UNIT_H

#include <cuda_runtime_api.h>

#include "cuda/kernels.h"
#include "device/backend.h"

typedef struct NppStaging NppStaging;
typedef struct NppGraphs NppGraphs;

typedef struct {
    NppUnit base;
    cudaStream_t compute, copy, upload, aside;
    cudaEvent_t produced;       /* holds the copy stream back until a send's data exists */
    cudaEvent_t forked, joined; /* order the aside stream with the compute stream */
    NppCudaContext kernels;
    NppStaging *staging;
    NppGraphs *graphs; /* NULL if they are switched off */
} NppGpu;

/* Whether a runtime call worked. If not, the message is "cannot <action>: <why>". */
static inline bool npp_cuda_check(cudaError_t status, const char *action, NppError *error) {
    if (status == cudaSuccess) {
        return true;
    }
    (void)cudaGetLastError(); /* or cuBLASLt and NCCL would take it for their own */
    return npp_fail(error, "cannot %s: %s", action, cudaGetErrorString(status));
}

static inline bool npp_cuda_select(int index, NppError *error) {
    return npp_cuda_check(cudaSetDevice(index), "use the GPU", error);
}

/* These three act on the current device. */

/* Its priority is above the default, which is the lowest and is left to the aside stream. */
static inline bool npp_stream_new(cudaStream_t *stream, NppError *error) {
    return npp_cuda_check(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, -1),
                          "create a stream", error);
}

/* A mark is an event that only orders work. */
static inline bool npp_mark_new(cudaEvent_t *mark, NppError *error) {
    unsigned flags = cudaEventDisableTiming | cudaEventBlockingSync;
    return npp_cuda_check(cudaEventCreateWithFlags(mark, flags), "create an event", error);
}

static inline bool npp_mark_record(cudaEvent_t mark, cudaStream_t stream, NppError *error) {
    return npp_cuda_check(cudaEventRecord(mark, stream), "record an event", error);
}

static inline bool npp_mark_wait(cudaEvent_t mark, cudaStream_t stream, NppError *error) {
    return npp_cuda_check(cudaStreamWaitEvent(stream, mark, 0), "wait for an event", error);
}

static inline bool npp_stream_copy(cudaStream_t stream, void *target, const void *source,
                                   size_t bytes, enum cudaMemcpyKind kind, NppError *error) {
    return npp_cuda_check(cudaMemcpyAsync(target, source, bytes, kind, stream), "copy", error);
}

/* event.c: the event functions of backend.h. */
NppEvent *npp_cuda_event_new(NppUnit *unit, NppError *error);
void npp_cuda_event_free(NppUnit *unit, NppEvent *event);
bool npp_cuda_event_record(NppUnit *unit, NppEvent *event, NppError *error);
bool npp_cuda_event_wait(NppUnit *unit, NppEvent *event, NppError *error);
bool npp_cuda_event_sync(NppEvent *event, NppError *error);
double npp_cuda_event_seconds(NppEvent *start, NppEvent *end);

/* tasks.c: issues a list as `launch_all` does, but never from a graph. The GPU is current. */
int npp_tasks_issue(NppGpu *gpu, const NppTask *tasks, int count, NppError *error);

/* graphs.c: lists of tasks that come back, as CUDA graphs. The GPU is current. */
bool npp_graphs_open(NppGpu *gpu, NppError *error);
void npp_graphs_close(NppGpu *gpu);
/* The list's graph; or NULL, and then it notes having seen the list. It makes no CUDA call. */
cudaGraphExec_t npp_graphs_find(NppGpu *gpu, const NppTask *tasks, int count);
/* Makes the graphs that are due. A list that CUDA will not take goes on without one. */
void npp_graphs_capture(NppGpu *gpu);

/* staging.c: copies from and to ordinary host memory, with the GPU current. */
bool npp_staging_open(NppGpu *gpu, NppError *error);
void npp_staging_close(NppGpu *gpu);
bool npp_staging_upload(NppGpu *gpu, void *data, const void *host, size_t bytes, NppError *error);
/* `host` holds the bytes once the stream has passed this point. */
bool npp_staging_download(NppGpu *gpu, cudaStream_t stream, void *host, const void *data,
                          size_t bytes, NppError *error);
/* Both streams are idle, so all of the staging memory is free. */
void npp_staging_rewind(NppGpu *gpu);

#endif
