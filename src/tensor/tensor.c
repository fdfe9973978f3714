/* Tensors that outlive a step. */
#include "tensor/tensor.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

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
    if (tensor->offloaded && !tensor->offload) {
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

/* Reads rather than maps: a file that is cut short under us is then an error, not a crash, and its
 * pages never count as ours. Without `staging` the bytes go straight to the tensor. */
static bool read_pieces(NppTensor *tensor, int file, int64_t offset, char *staging,
                        NppError *error) {
    size_t bytes = npp_tensor_bytes(tensor);
    for (size_t done = 0; done < bytes;) {
        char *target = staging ? staging : (char *)tensor->data + done;
        ssize_t got = pread(file, target, piece_bytes(bytes - done), offset + (int64_t)done);
        if (got <= 0) {
            return npp_fail(error, "%s", got ? strerror(errno) : "the file is cut short");
        }
        if (staging && !npp_tensor_write(tensor, done, staging, (size_t)got, error)) {
            return false;
        }
        done += (size_t)got;
    }
    return true;
}

bool npp_tensor_read_file(NppTensor *tensor, const char *path, int64_t offset, NppError *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return npp_fail(error, "%s: %s", path, strerror(errno));
    }
    bool direct = tensor->device->backend->on_host && !tensor->offload;
    char *staging = direct ? NULL : malloc(STAGING_BYTES);
    bool ok = direct || staging ? read_pieces(tensor, file, offset, staging, error)
                                : npp_fail(error, "not enough memory");
    free(staging);
    close(file);
    return ok || npp_fail(error, "%s: %s", path, error->message);
}
