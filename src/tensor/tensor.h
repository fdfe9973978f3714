/* A tensor that outlives a step: a weight, a gradient, optimizer state, a cache, a REPL result. */
#ifndef NPP_TENSOR_H
#define NPP_TENSOR_H

#include "device/device.h"
#include "io/reader.h"
#include "tensor/type.h"

typedef struct NppTensor NppTensor;

/* The struct is counted, since graphs point at it. The memory is not: it ends with
 * npp_tensor_vacate, or with the last reference, and a run that needs it then fails. */
struct NppTensor {
    int references;
    NppType type;
    NppDevice *device;
    void *data;          /* NULL if only declared, which is enough for planning */
    NppTensor *gradient; /* f32, held by this tensor; NULL if it is frozen */
    /* An offloaded tensor never has `data`. Its bytes are in `offload`: in a spill file in `folder`
     * (owned), or without one in host memory. Programs bring them to `device` for each use. */
    bool offloaded;
    char *folder;
    NppOffload *offload;
};

/* Declares a tensor, with one reference and no memory. */
NppTensor *npp_tensor_new(NppDevice *device, const NppType *type, NppError *error);
/* Marks a tensor that has just been declared as offloaded. */
bool npp_tensor_declare_offloaded(NppTensor *tensor, const char *folder, NppError *error);
NppTensor *npp_tensor_retain(NppTensor *tensor);
/* Accepts NULL. */
void npp_tensor_release(NppTensor *tensor);

/* Gives it uninitialized memory, if it has none. */
bool npp_tensor_allocate(NppTensor *tensor, NppError *error);
void npp_tensor_vacate(NppTensor *tensor);
/* Moves it in place: every holder sees the new device. Its gradient is moved separately. */
bool npp_tensor_move(NppTensor *tensor, NppDevice *device, NppError *error);
/* The two have the same type, and memory. */
bool npp_tensor_copy(NppTensor *target, const NppTensor *source, NppError *error);
/* Between ordinary host memory and a range of its bytes. */
bool npp_tensor_write(NppTensor *tensor, size_t offset, const void *host, size_t bytes,
                      NppError *error);
bool npp_tensor_read(const NppTensor *tensor, size_t offset, void *host, size_t bytes,
                     NppError *error);
/* Fills a range of its bytes, holding only a few of them on the host at a time. */
bool npp_tensor_fill(NppTensor *tensor, size_t offset, size_t bytes, NppReader *reader,
                     NppError *error);

static inline bool npp_tensor_is_filled(const NppTensor *tensor) {
    return tensor->data || tensor->offload;
}

static inline size_t npp_tensor_bytes(const NppTensor *tensor) {
    return npp_type_bytes(&tensor->type, NULL);
}

#endif
