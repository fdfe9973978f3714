/* A sound file that is being read, with its channels averaged. */
#ifndef NPP_TRACK_H
#define NPP_TRACK_H

#include "media/file.h"

#include <mpg123.h>
#include <sndfile.h>

enum { NPP_TRACK_BLOCK = 4096 };

typedef struct {
    NppMediaFile file;
    SNDFILE *sound; /* one of these two reads it */
    mpg123_handle *mp3;
    int rate, channels;
    int64_t position, declared; /* in frames; the second is 0 if the file does not say */
    float *block;               /* [NPP_TRACK_BLOCK, channels] */
} NppTrack;

bool npp_track_open(NppTrack *track, const char *path, NppError *error);
void npp_track_close(NppTrack *track);
bool npp_track_seek(NppTrack *track, int64_t frame, NppError *error);
/* Leaves the next samples at the start of the block; `count` is 0 at the end. */
bool npp_track_next(NppTrack *track, int64_t *count, NppError *error);
/* Once all is read: fails if the file was meant to have more. */
bool npp_track_check_end(NppTrack *track, NppError *error);

#endif
