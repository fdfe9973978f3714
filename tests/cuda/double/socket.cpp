/* A local socket with an abstract name, which leaves no file behind. */
#include "socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>

#include "violation.h"

namespace sim {

Socket::Socket(size_t process, size_t number, bool listens) {
    address.sun_family = AF_UNIX;
    (void)snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "npp-double-%zu-%zu", process,
                   number);
    if (listens) {
        listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        SIM_REQUIRE(bind(listener, (sockaddr *)&address, sizeof address) == 0 &&
                        listen(listener, 1) == 0,
                    "an NCCL id is used twice");
    }
}

bool Socket::move(bool sends, void *data, size_t bytes, size_t &done) const {
    for (ssize_t moved = 1; done < bytes && moved > 0; done += moved > 0 ? moved : 0) {
        char *rest = (char *)data + done;
        moved = sends ? send(stream, rest, bytes - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                      : recv(stream, rest, bytes - done, MSG_DONTWAIT);
    }
    return done == bytes;
}

bool Socket::greet(int own, int *other) {
    if (stream < 0 && listener >= 0) {
        stream = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    } else if (stream < 0) {
        stream = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(stream, (sockaddr *)&address, sizeof address) != 0) {
            close(stream);
            stream = -1;
        }
    }
    bool done = stream >= 0 && move(true, &own, sizeof own, said_bytes) &&
                move(false, &heard, sizeof heard, heard_bytes);
    *other = done ? heard : -1;
    return done;
}

bool Socket::carry(Passage &passage, bool sends, void *data, size_t bytes) const {
    passage.announced = sends ? bytes : passage.announced;
    if (!move(sends, &passage.announced, sizeof passage.announced, passage.header)) {
        return false;
    }
    SIM_REQUIRE(passage.announced == bytes, "NCCL matches %zu bytes with %zu", passage.announced,
                bytes);
    char receipt = 0;
    return move(sends, data, bytes, passage.body) && move(!sends, &receipt, 1, passage.receipt);
}

} // namespace sim
