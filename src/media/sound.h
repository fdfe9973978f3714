/* Sound files as one channel at a model's rate, and Whisper's view of them. */
#ifndef NPP_SOUND_H
#define NPP_SOUND_H

#include "error.h"

#include <stdint.h>

typedef struct {
    int rate, channels;
    int64_t frames;
} NppSoundFacts;

/* Decodes it to its end, which alone tells that it is whole. Ctrl-C stops this. */
bool npp_sound_check(const char *path, NppSoundFacts *facts, NppError *error);
/* Writes the samples from `first` on, counted at `rate`. Past the file's end nothing is written. */
bool npp_sound_read(const char *path, int rate, int64_t first, int64_t count, float *samples,
                    NppError *error);

typedef struct {
    int rate, mels, n_fft, hop_length;
} NppMelSettings;

/* `features` is [mels, count / hop_length]. n_fft is even, and at most `count`. */
bool npp_log_mel(const NppMelSettings *settings, const float *samples, int64_t count,
                 float *features, NppError *error);

#endif
