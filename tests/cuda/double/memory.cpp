/* Who owns each byte of device and pinned memory, and which tasks in flight use it. Two tasks race
 * if they share bytes, one writes, and no chain of events or host waits orders them. That is judged
 * as they are issued, so it does not depend on the order in which they happen to run. */
#include <cstdlib>
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

constexpr size_t ALIGNMENT = 256;

/* Every byte of new device memory: a NaN in each float type, and -1 as an index. */
constexpr int POISON = 0xff;

std::map<const char *, Allocation> &allocations() {
    static auto *all = new std::map<const char *, Allocation>;
    return *all;
}

void check_owner(const Allocation *allocation, int device, const char *what) {
    SIM_REQUIRE(allocation, "foreign pointer: %s is not in memory that CUDA allocated", what);
    SIM_REQUIRE(allocation->device == device,
                "foreign pointer: %s belongs to device %d, not to device %d (%d is pinned memory)",
                what, allocation->device, device, PINNED);
}

} // namespace

void *allocate(size_t bytes, int device) {
    forbid_beside_capture("allocating");
    void *data = nullptr;
    if (posix_memalign(&data, ALIGNMENT, bytes) != 0) {
        return nullptr;
    }
    if (device != PINNED && !is_dry()) {
        memset(data, POISON, bytes);
    }
    allocations()[(char *)data] = {(char *)data, bytes, device};
    return data;
}

void release(void *data, int device) {
    forbid_beside_capture("freeing");
    Allocation *allocation = find_allocation(data);
    check_owner(allocation, device, "the memory to free");
    SIM_REQUIRE(allocation->begin == data, "the memory to free is inside an allocation");
    for (auto &[stream, accesses] : allocation->accesses) {
        SIM_REQUIRE(accesses.empty() || host_has_seen(stream, accesses.back().position),
                    "memory is freed while %s may still use it", accesses.back().what);
    }
    if (device != PINNED) {
        gpus()[device].used -= allocation->bytes;
    }
    allocations().erase((char *)data);
    free(data);
}

Allocation *find_allocation(const void *data) {
    auto after = allocations().upper_bound((const char *)data);
    if (after == allocations().begin()) {
        return nullptr;
    }
    Allocation &allocation = std::prev(after)->second;
    return (const char *)data < allocation.begin + allocation.bytes ? &allocation : nullptr;
}

void touch(Stream &stream, int device, const void *data, size_t bytes, bool writes,
           const char *what) {
    if (bytes == 0) {
        return;
    }
    if (stream.capture) {
        return capture_work(stream,
                            [=](Stream &self) { touch(self, device, data, bytes, writes, what); });
    }
    Allocation *allocation = find_allocation(data);
    check_owner(allocation, device, what);
    Access access = {(const char *)data, (const char *)data + bytes, writes, stream.issued, what};
    SIM_REQUIRE(access.end <= allocation->begin + allocation->bytes,
                "%s runs %td bytes past its allocation", what,
                access.end - allocation->begin - (ptrdiff_t)allocation->bytes);
    for (auto &[other, accesses] : allocation->accesses) {
        while (!accesses.empty() && host_has_seen(other, accesses.front().position)) {
            accesses.pop_front();
        }
        for (auto earlier = accesses.rbegin();
             earlier != accesses.rend() && !is_ordered(stream, other, earlier->position);
             ++earlier) {
            SIM_REQUIRE(!(writes || earlier->writes) || earlier->end <= access.begin ||
                            access.end <= earlier->begin,
                        "missing event wait: %s races with %s in the memory of device %d", what,
                        earlier->what, device);
        }
    }
    allocation->accesses[stream.number].push_back(access);
}

} // namespace sim
