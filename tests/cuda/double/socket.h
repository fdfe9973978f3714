/* How the stand-in for NCCL reaches a rank in another process of this machine. No call waits: each
 * does what it can, and says whether it is done. A peer that has gone is never noticed, as with the
 * real library's faster transports. */
#ifndef NPP_DOUBLE_SOCKET_H
#define NPP_DOUBLE_SOCKET_H

#include <sys/un.h>

#include <cstddef>

namespace sim {

/* How far one transfer has come. */
struct Passage {
    size_t announced = 0; /* the sender's count of bytes */
    size_t header = 0, body = 0, receipt = 0;
};

class Socket {
  public:
    /* The two numbers name it. */
    Socket(size_t process, size_t number, bool listens);
    /* Connects, and trades a number with the other end. */
    bool greet(int own, int *other);
    /* A send is done only when its receive is. */
    bool carry(Passage &passage, bool sends, void *data, size_t bytes) const;

  private:
    bool move(bool sends, void *data, size_t bytes, size_t &done) const;

    sockaddr_un address = {};
    int listener = -1, stream = -1, heard = -1;
    size_t said_bytes = 0, heard_bytes = 0;
};

} // namespace sim

#endif
