/* Links: the one-way paths from a GPU to a GPU (perhaps itself), and their transports.
 *
 * The sender's thread issues both halves of a transfer. So a transfer waits only for work that was
 * issued before it, and no order of the devices' threads can deadlock. */
#ifndef NPP_CUDA_LINK_H
#define NPP_CUDA_LINK_H

#include "unit.h"

enum { NPP_MAX_GPUS = 64 };

typedef struct NppLink NppLink;

/* Each function is called with the sender current, and may leave the receiver current. */
typedef struct {
    const char *name;
    bool (*open)(NppLink *link, NppError *error);
    /* Issues the copy on the sender's copy stream, which goes on once the bytes have arrived. */
    bool (*send)(NppLink *link, void *target, const void *data, size_t bytes, NppError *error);
    /* Whether every transfer that the streams have passed really arrived. NULL if they tell. */
    bool (*check)(NppLink *link, NppError *error);
    /* Also after a failed `open`. */
    void (*close)(NppLink *link);
} NppTransport;

struct NppLink {
    const NppTransport *transport;
    NppGpu *from, *to;
    cudaStream_t inbound; /* on the receiver, for its half of a transfer */
    cudaEvent_t departed; /* the sender's */
    cudaEvent_t arrived;  /* the receiver's */
    bool pending;         /* used since the sender last finished */
    void *state;          /* the transport's */
};

extern const NppTransport npp_peer_transport, npp_host_transport, npp_nccl_transport;

/* The version of the NCCL that would be used, as "2.28.9". */
bool npp_nccl_version(char *text, size_t size, NppError *error);

/* The wire functions of backend.h, which are NCCL's too. */
bool npp_wire_ticket(NppUnit *unit, NppTicket *ticket, NppError *error);
NppWire *npp_wire_open(NppUnit *unit, const NppTicket *ticket, bool sends, bool (*abandon)(void),
                       NppError *error);
bool npp_wire_carry(NppWire *wire, void *data, size_t bytes, NppError *error);
void npp_wire_close(NppWire *wire);

/* Opens and proves the link unless it is known to work, and names its transport. */
const char *npp_link_connect(NppGpu *from, NppGpu *to, NppError *error);
/* With the sender current. */
bool npp_link_send(NppGpu *from, NppGpu *to, void *target, const void *data, size_t bytes,
                   NppError *error);
/* Waits for the receivers' halves of the GPU's transfers, and checks that all of them arrived. */
bool npp_links_finish(NppGpu *from, NppError *error);
/* Closes the links from and to an idle GPU. */
void npp_links_close(NppGpu *gpu);

#endif
