/* Tensors that outlive a step. */
#include "tensor/tensor.h"

#include <string.h>

enum { STAGING_BYTES = 8 << 20 };

NppTensor *npp_tensor_new(NppDevice *device, const NppType *type, NppError *error) {
    NppTensor *tensor = npp_type_check(type, error) ? npp_zeroed(1, sizeof *tensor, error) : NULL;
    if (tensor) {
        *tensor = (NppTensor){.references = 1, .type = *type, .device = device};
    }
    return tensor;
}

bool npp_tensor_declare_offloaded(NppTensor *tensor, const char *folder, NppError *error) {
    tensor->offloaded = true;
    tensor->folder = folder ? strdup(folder) : NULL;
    return !folder || tensor->folder || npp_fail(error, "not enough memory");
}

NppTensor *npp_tensor_retain(NppTensor *tensor) {
    tensor->references++;
    return tensor;
}

void npp_tensor_release(NppTensor *tensor) {
    if (tensor && --tensor->references == 0) {
        npp_tensor_vacate(tensor);
        npp_tensor_release(tensor->gradient);
        free(tensor->folder);
        free(tensor);
    }
}

bool npp_tensor_allocate(NppTensor *tensor, NppError *error) {
    size_t bytes = npp_tensor_bytes(tensor);
    if (tensor->offloaded && !tensor->offload && !tensor->device->remote) {
        tensor->offload = npp_offload_new(tensor->device->unit, tensor->folder, bytes, error);
    } else if (!npp_tensor_is_filled(tensor)) {
        tensor->data = npp_device_alloc(tensor->device, bytes, error);
    }
    return npp_tensor_is_filled(tensor);
}

void npp_tensor_vacate(NppTensor *tensor) {
    npp_device_free(tensor->device, tensor->data, npp_tensor_bytes(tensor));
    npp_offload_free(tensor->offload);
    tensor->data = NULL;
    tensor->offload = NULL;
}

bool npp_tensor_write(NppTensor *tensor, size_t offset, const void *host, size_t bytes,
                      NppError *error) {
    if (tensor->device->remote) {
        return true;
    }
    return tensor->offload ? npp_offload_write(tensor->offload, offset, host, bytes, error)
                           : npp_device_write(tensor->device, (char *)tensor->data + offset, host,
                                              bytes, error);
}

bool npp_tensor_read(const NppTensor *tensor, size_t offset, void *host, size_t bytes,
                     NppError *error) {
    return tensor->offload
               ? npp_offload_read(tensor->offload, offset, host, bytes, error)
               : npp_device_read(tensor->device, host, (char *)tensor->data + offset, bytes, error);
}

static size_t piece_bytes(size_t remaining) {
    return remaining < STAGING_BYTES ? remaining : STAGING_BYTES;
}

bool npp_tensor_copy(NppTensor *target, const NppTensor *source, NppError *error) {
    size_t bytes = npp_tensor_bytes(source);
    if (!target->offload && !source->offload) {
        return npp_device_copy(source->device, target->device, target->data, source->data, bytes,
                               error);
    }
    char *staging = malloc(piece_bytes(bytes) + 1);
    bool ok = staging || npp_fail(error, "not enough memory");
    for (size_t done = 0; ok && done < bytes; done += STAGING_BYTES) {
        size_t piece = piece_bytes(bytes - done);
        ok = npp_tensor_read(source, done, staging, piece, error) &&
             npp_tensor_write(target, done, staging, piece, error);
    }
    free(staging);
    return ok;
}

bool npp_tensor_move(NppTensor *tensor, NppDevice *device, NppError *error) {
    if (tensor->data && tensor->device != device) {
        NppTensor moved = {.type = tensor->type, .device = device};
        if (!npp_tensor_allocate(&moved, error) || !npp_tensor_copy(&moved, tensor, error)) {
            npp_tensor_vacate(&moved);
            return false;
        }
        npp_tensor_vacate(tensor);
        tensor->data = moved.data;
    }
    tensor->device = device;
    return true;
}

bool npp_tensor_fill(NppTensor *tensor, size_t offset, size_t bytes, NppReader *reader,
                     NppError *error) {
    if (tensor->device->backend->on_host && !tensor->offload) {
        return npp_reader_read(reader, (char *)tensor->data + offset, bytes, error);
    }
    char *staging = malloc(piece_bytes(bytes) + 1);
    bool ok = staging || npp_fail(error, "not enough memory");
    for (size_t done = 0; ok && done < bytes; done += STAGING_BYTES) {
        size_t piece = piece_bytes(bytes - done);
        ok = npp_reader_read(reader, staging, piece, error) &&
             npp_tensor_write(tensor, offset + done, staging, piece, error);
    }
    free(staging);
    return ok;
}
