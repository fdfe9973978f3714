/* Checking a sound file, and reading a part of it. As in librosa, libsoxr changes the rate, at its
 * high quality. */
#include "media/sound.h"

#include "base/interrupt.h"
#include "media/track.h"

#include <pthread.h>
#include <soxr.h>
#include <string.h>

bool npp_sound_check(const char *path, NppSoundFacts *facts, NppError *error) {
    NppTrack track;
    if (!npp_track_open(&track, path, error)) {
        return false;
    }
    bool ok = true;
    for (int64_t count = 1; ok && count > 0;) {
        ok = (!npp_interrupt_pending() || npp_fail(error, NPP_INTERRUPTED)) &&
             npp_track_next(&track, &count, error);
    }
    ok = ok && npp_track_check_end(&track, error);
    *facts = (NppSoundFacts){track.rate, track.channels, track.position};
    npp_track_close(&track);
    return ok && (facts->frames > 0 || npp_fail(error, "it has no samples"));
}

/* The samples that are wanted of a stream. */
typedef struct {
    int64_t skip, room;
    float *to;
} Window;

static void window_add(Window *window, const float *samples, int64_t count) {
    int64_t skipped = count < window->skip ? count : window->skip;
    int64_t kept = count - skipped < window->room ? count - skipped : window->room;
    memcpy(window->to, samples + skipped, kept * sizeof *samples);
    *window = (Window){window->skip - skipped, window->room - kept, window->to + kept};
}

/* No samples stand for the end, which brings out those that the filter holds. */
static bool resample(soxr_t resampler, const float *samples, size_t count, Window *window,
                     NppError *error) {
    const float *from = count ? samples : NULL;
    size_t made = 0;
    do {
        float result[NPP_TRACK_BLOCK];
        size_t used = 0;
        soxr_error_t problem =
            soxr_process(resampler, from, count, &used, result, NPP_TRACK_BLOCK, &made);
        if (problem) {
            return npp_fail(error, "its rate cannot be changed: %s", problem);
        }
        window_add(window, result, (int64_t)made);
        from = from ? from + used : NULL;
        count -= used;
    } while (count > 0 || made > 0);
    return true;
}

bool npp_sound_read(const char *path, int rate, int64_t first, int64_t count, float *samples,
                    NppError *error) {
    NppTrack track;
    if (!npp_track_open(&track, path, error)) {
        return false;
    }
    /* The two rates' samples meet at whole seconds, and the filter settles within one. */
    int64_t second = first < rate ? 0 : first / rate - 1;
    Window window = {first - second * rate, count, NULL};
    window.to = samples;
    bool ok = second == 0 || npp_track_seek(&track, second * track.rate, error);
    soxr_t resampler = NULL;
    if (ok && rate != track.rate) {
        soxr_error_t problem = NULL;
        soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
        static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* it sets up shared tables */
        pthread_mutex_lock(&lock);
        resampler = soxr_create(track.rate, rate, 1, &problem, NULL, &quality, NULL);
        pthread_mutex_unlock(&lock);
        ok = !problem || npp_fail(error, "its rate cannot be changed: %s", problem);
    }
    for (int64_t read = 1; ok && read > 0 && window.room > 0;) {
        ok = npp_track_next(&track, &read, error);
        if (ok && resampler) {
            ok = resample(resampler, track.block, (size_t)read, &window, error);
        } else if (ok) {
            window_add(&window, track.block, read);
        }
    }
    soxr_delete(resampler);
    npp_track_close(&track);
    return ok;
}
