/* Sound files, through libsndfile. MP3 goes straight to libmpg123: where a file does not state its
 * length, libsndfile guesses one from the first frame, and reads no further. */
#include "media/track.h"

#include "base/list.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { MOST_CHANNELS = 64, LEAST_RATE = 1000, MOST_RATE = 768000, MOST_HOURS = 6 };

void npp_track_close(NppTrack *track) {
    if (track->sound) {
        sf_close(track->sound);
    }
    mpg123_delete(track->mp3);
    (void)fclose(track->file.stream);
    free(track->block);
}

static bool fail(const NppTrack *track, NppError *error) {
    return npp_fail(error, "the sound is damaged or cut short: %s",
                    track->mp3 ? mpg123_strerror(track->mp3) : sf_strerror(track->sound));
}

static bool check_length(const NppTrack *track, int64_t frames, NppError *error) {
    return frames <= (int64_t)track->rate * MOST_HOURS * 3600 ||
           npp_fail(error, "it is past the limit of %d hours", MOST_HOURS);
}

static bool is_mp3(const NppMediaFile *file) {
    const uint8_t *start = file->start;
    if (memcmp(start, "ID3", 3) != 0) {
        return start[0] == 0xff && start[1] >= 0xe0;
    }
    char mark[4] = ""; /* some programs put that tag before a FLAC too */
    off_t end = 10 + (start[6] << 21 | start[7] << 14 | start[8] << 7 | start[9]);
    return pread(fileno(file->stream), mark, 4, end) != 4 || memcmp(mark, "fLaC", 4) != 0;
}

static bool open_mp3(NppTrack *track, NppError *error) {
    long rate = 0;
    int encoding = 0;
    track->mp3 = mpg123_new(NULL, NULL);
    mpg123_param(track->mp3, MPG123_ADD_FLAGS, MPG123_QUIET | MPG123_FORCE_FLOAT, 0);
    if (mpg123_open_fd(track->mp3, fileno(track->file.stream)) != MPG123_OK ||
        mpg123_getformat(track->mp3, &rate, &track->channels, &encoding) != MPG123_OK) {
        return npp_fail(error, "the MP3 is damaged or cut short: it has no whole frame");
    }
    track->rate = (int)rate;
    mpg123_set_filesize(track->mp3, 0); /* so that the length is the stated one, never a guess */
    track->declared = mpg123_length(track->mp3);
    return true;
}

static bool open_other(NppTrack *track, NppError *error) {
    /* Given a name, the library would guess at headerless formats by its extension. It closes the
     * descriptor that it gets, when it fails too. */
    SF_INFO info = {0};
    track->sound = sf_open_fd(dup(fileno(track->file.stream)), SFM_READ, &info, SF_TRUE);
    if (!track->sound && sf_error(NULL) == SF_ERR_UNRECOGNISED_FORMAT) {
        return npp_fail(error, "it is %s, not WAV, FLAC, Ogg or MP3",
                        npp_media_guess(&track->file));
    }
    track->rate = info.samplerate;
    track->channels = info.channels;
    track->declared = info.frames == SF_COUNT_MAX ? 0 : info.frames;
    return track->sound || fail(track, error);
}

static bool check_header(const NppTrack *track, NppError *error) {
    if (track->channels > MOST_CHANNELS) {
        return npp_fail(error, "%d channels is past the limit of %d", track->channels,
                        MOST_CHANNELS);
    }
    if (track->rate < LEAST_RATE || track->rate > MOST_RATE) {
        return npp_fail(error, "%d Hz is past the limits of %d to %d", track->rate, LEAST_RATE,
                        MOST_RATE);
    }
    return check_length(track, track->declared, error);
}

bool npp_track_open(NppTrack *track, const char *path, NppError *error) {
    *track = (NppTrack){0};
    if (!npp_media_open(path, &track->file, error)) {
        return false;
    }
    (void)lseek(fileno(track->file.stream), 0, SEEK_SET);
    if ((is_mp3(&track->file) ? open_mp3 : open_other)(track, error) &&
        check_header(track, error)) {
        track->block = npp_zeroed((size_t)NPP_TRACK_BLOCK * track->channels, sizeof(float), error);
    }
    if (!track->block) {
        npp_track_close(track);
        return false;
    }
    return true;
}

bool npp_track_seek(NppTrack *track, int64_t frame, NppError *error) {
    track->position = track->mp3 ? mpg123_seek(track->mp3, frame, SEEK_SET)
                                 : sf_seek(track->sound, frame, SEEK_SET);
    return track->position == frame || fail(track, error);
}

static bool read_block(NppTrack *track, int64_t *count, NppError *error) {
    if (track->sound) {
        *count = sf_readf_float(track->sound, track->block, NPP_TRACK_BLOCK);
        return !sf_error(track->sound) || fail(track, error);
    }
    size_t frame_bytes = track->channels * sizeof(float);
    size_t bytes = 0;
    int status = mpg123_read(track->mp3, track->block, NPP_TRACK_BLOCK * frame_bytes, &bytes);
    *count = (int64_t)(bytes / frame_bytes);
    if (status == MPG123_NEW_FORMAT) {
        return npp_fail(error, "the MP3's rate or channels change on the way");
    }
    return status == MPG123_OK || status == MPG123_DONE || fail(track, error);
}

bool npp_track_next(NppTrack *track, int64_t *count, NppError *error) {
    if (!read_block(track, count, error)) {
        return false;
    }
    for (int64_t frame = 0; frame < *count; frame++) {
        float sum = 0;
        for (int channel = 0; channel < track->channels; channel++) {
            sum += track->block[frame * track->channels + channel];
        }
        if (!(fabsf(sum) < 1e12F)) { /* beyond which its power is no float */
            return npp_fail(error, "it has a sample of %g", sum);
        }
        track->block[frame] = sum / (float)track->channels;
    }
    track->position += *count;
    return check_length(track, track->position, error);
}

/* libsndfile mends the length of a WAV that is cut short, and only its log tells. */
static bool was_mended(NppTrack *track) {
    enum { UNKNOWN = 0x7f000000 }; /* from here on, what a writer to a pipe puts for a length */
    char log[4096] = "";
    sf_command(track->sound, SFC_GET_LOG_INFO, log, sizeof log);
    const char *line = strstr(log, "\ndata : ");
    char *rest = NULL;
    long long stated = line ? strtoll(line + strlen("\ndata : "), &rest, 10) : 0;
    return stated > 0 && stated < UNKNOWN && strncmp(rest, " (should be", 11) == 0;
}

/* An Ogg states no length, and libsndfile reads only its first stream. So the last page must be
 * whole, end a stream, and be of the same one as the first. */
static bool check_last_page(const NppMediaFile *file, bool *is_whole, NppError *error) {
    enum { FLAGS = 5, SERIAL = 14, HEAD = 27, ENDS_STREAM = 4, LONGEST = 1 << 16 };
    uint8_t tail[LONGEST];
    off_t size = lseek(fileno(file->stream), 0, SEEK_END);
    ssize_t count = pread(fileno(file->stream), tail, LONGEST, size > LONGEST ? size - LONGEST : 0);
    *is_whole = false;
    for (ssize_t at = count - HEAD; at >= 0; at--) {
        if (memcmp(tail + at, "OggS", 5) == 0) {
            ssize_t end = at + HEAD + tail[at + HEAD - 1];
            for (int i = 0; end <= count && i < tail[at + HEAD - 1]; i++) {
                end += tail[at + HEAD + i];
            }
            *is_whole = end <= count && tail[at + FLAGS] & ENDS_STREAM;
            return memcmp(tail + at + SERIAL, file->start + SERIAL, 4) == 0 ||
                   npp_fail(error, "it has several Ogg streams; save it as one");
        }
    }
    return true;
}

bool npp_track_check_end(NppTrack *track, NppError *error) {
    bool is_whole = !track->sound || !was_mended(track);
    if (memcmp(track->file.start, "OggS", 4) == 0 &&
        !check_last_page(&track->file, &is_whole, error)) {
        return false;
    }
    return (is_whole && track->position >= track->declared) ||
           npp_fail(error, "the sound is cut short, after %.2f s",
                    (double)track->position / track->rate);
}
