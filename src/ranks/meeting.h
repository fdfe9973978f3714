/* The one collective call: every rank hands each other rank some bytes. */
#ifndef NPP_MEETING_H
#define NPP_MEETING_H

#include "ranks/post.h"

typedef struct {
    char *data;
    size_t bytes;
} NppLetter;

/* Both lists have a letter for each rank; this rank's own are left alone. The caller frees the data
 * of `received`, which starts zeroed, also after a failure. */
bool npp_meeting_hold(const NppLetter *sent, NppLetter *received, NppError *error);

#endif
