/* The table of open devices. */
#include "device/device.h"

#include "device/described.h"
#include "device/plugin.h"

#include <string.h>

#define MIB (1024.0 * 1024.0)

static NppDevice devices[NPP_MAX_DEVICES];
static int device_count;

static NppUnit *open_unit(const char *name, NppError *error) {
    size_t kind_length = strcspn(name, ":");
    const char *digits = name + kind_length + (name[kind_length] != '\0');
    size_t digit_count = strspn(digits, "0123456789");
    if (kind_length > 8 || digit_count < 1 || digit_count > 2 || digits[digit_count] ||
        (digit_count == 2 && digits[0] == '0')) {
        npp_error_set(error, "a device is named as in \"cpu:0\" or \"cuda:1\"");
        return NULL;
    }
    char kind[9] = "";
    memcpy(kind, name, kind_length);
    const NppBackend *backend = npp_backend_find(kind, error);
    return backend ? backend->open((int)strtol(digits, NULL, 10), error) : NULL;
}

static bool open_device(NppDevice *device, const char *name, NppError *error) {
    NppUnit *unit =
        npp_described_is(name) ? npp_described_open(name, error) : open_unit(name, error);
    if (!unit) {
        return false;
    }
    *device = (NppDevice){.backend = unit->backend, .unit = unit};
    (void)snprintf(device->name, sizeof device->name, "%s", name);
    device->worker = npp_worker_new(error);
    if (!device->worker) {
        device->backend->close(device->unit);
    }
    return device->worker != NULL;
}

NppDevice *npp_device_find(const char *name, NppError *error) {
    for (int i = 0; i < device_count; i++) {
        if (strcmp(devices[i].name, name) == 0) {
            return &devices[i];
        }
    }
    if (device_count == NPP_MAX_DEVICES) {
        npp_error_set(error, "cannot use '%s': at most %d devices can be open", name,
                      NPP_MAX_DEVICES);
        return NULL;
    }
    if (!open_device(&devices[device_count], name, error)) {
        npp_error_set(error, "cannot use device '%s': %s", name, error->message);
        return NULL;
    }
    return &devices[device_count++];
}

NppDevice *npp_device_at(int index) {
    return index < device_count ? &devices[index] : NULL;
}

void npp_device_close_all(void) {
    while (device_count > 0) {
        NppDevice *device = &devices[--device_count];
        npp_worker_free(device->worker);
        npp_prefetcher_free(device->prefetcher);
        npp_device_release_arena(device);
        for (int i = 0; i < device->events.count; i++) {
            device->backend->event_free(device->unit, device->events.items[i]);
        }
        free(device->events.items);
        device->backend->close(device->unit);
    }
}

/* The host would promise memory that it lacks and kill us later, so its devices count together. */
static bool has_room(const NppDevice *device, size_t bytes, NppError *error) {
    size_t used = 0;
    size_t capacity = 0;
    for (const NppDevice *other = devices; other < devices + device_count; other++) {
        if (other == device || (other->backend->on_host && device->backend->on_host)) {
            used += other->bytes;
            capacity = other->unit->capacity > capacity ? other->unit->capacity : capacity;
        }
    }
    return (used <= capacity && bytes <= capacity - used) ||
           npp_fail(error, "out of memory: %.1f MiB more are needed, with %.1f of %.1f MiB in use",
                    (double)bytes / MIB, (double)used / MIB, (double)capacity / MIB);
}

void *npp_device_alloc(NppDevice *device, size_t bytes, NppError *error) {
    void *data = has_room(device, bytes, error)
                     ? device->backend->alloc(device->unit, bytes ? bytes : 1, error)
                     : NULL;
    if (!data) {
        (void)npp_device_fail(device, error);
        return NULL;
    }
    device->bytes += bytes;
    if (device->bytes > device->peak_bytes) {
        device->peak_bytes = device->bytes;
    }
    return data;
}

void npp_device_free(NppDevice *device, void *data, size_t bytes) {
    if (data) {
        device->backend->free(device->unit, data);
        device->bytes -= bytes;
    }
}

void npp_device_release_arena(NppDevice *device) {
    npp_device_free(device, device->arena, device->arena_bytes);
    device->arena = NULL;
    device->arena_bytes = 0;
}

bool npp_device_reserve(NppDevice *device, size_t bytes, int events, NppError *error) {
    if (bytes > device->arena_bytes || !device->arena) {
        npp_device_release_arena(device);
        device->arena = npp_device_alloc(device, bytes, error);
        if (!device->arena) {
            return false;
        }
        device->arena_bytes = bytes;
    }
    while (!device->backend->on_host && device->events.count < events) {
        NppEvent *event = device->backend->event_new(device->unit, error);
        if (!event) {
            return npp_device_fail(device, error);
        }
        /* NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers */
        if (!npp_list_push(&device->events, event, error)) {
            device->backend->event_free(device->unit, event);
            return false;
        }
    }
    return true;
}

const char *npp_device_connect(NppDevice *from, NppDevice *to, NppError *error) {
    if (from->backend->on_host || to->backend->on_host) {
        return "memory";
    }
    const char *transport = from->backend->connect(from->unit, to->unit, error);
    if (!transport) {
        npp_error_set(error, "%s to %s: %s", from->name, to->name, error->message);
    }
    return transport;
}

/* Waits even if the work failed to start, and keeps the first message. */
static bool settle(NppDevice *device, bool started, NppError *error) {
    NppError later;
    bool finished = device->backend->finish(device->unit, started ? error : &later);
    return (started && finished) || npp_device_fail(device, error);
}

bool npp_device_write(NppDevice *device, void *data, const void *host, size_t bytes,
                      NppError *error) {
    return !bytes ||
           settle(device, device->backend->write(device->unit, data, host, bytes, error), error);
}

bool npp_device_read(NppDevice *device, void *host, const void *data, size_t bytes,
                     NppError *error) {
    return !bytes ||
           settle(device, device->backend->read(device->unit, host, data, bytes, error), error);
}

bool npp_device_copy(NppDevice *from, NppDevice *to, void *target, const void *data, size_t bytes,
                     NppError *error) {
    if (from->backend->on_host) {
        return npp_device_write(to, target, data, bytes, error);
    }
    if (to->backend->on_host) {
        return npp_device_read(from, target, data, bytes, error);
    }
    return !bytes ||
           (npp_device_connect(from, to, error) &&
            settle(from, from->backend->send(from->unit, to->unit, target, data, bytes, error),
                   error));
}
