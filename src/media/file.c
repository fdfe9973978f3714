/* Opening a file of pictures or sound. */
#include "media/file.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#define MOST_BYTES (4LL << 30)

bool npp_media_open(const char *path, NppMediaFile *file, NppError *error) {
    struct stat status;
    *file = (NppMediaFile){0};
    if (stat(path, &status) != 0) {
        return npp_fail(error, "%s", strerror(errno));
    }
    if (!S_ISREG(status.st_mode)) { /* it is read more than once, which a pipe cannot be */
        return npp_fail(error, S_ISDIR(status.st_mode) ? "it is a folder" : "it is no plain file");
    }
    if (status.st_size == 0 || status.st_size > MOST_BYTES) {
        return npp_fail(error, status.st_size ? "it is past the limit of 4 GiB" : "it is empty");
    }
    file->stream = fopen(path, "rbe");
    if (!file->stream) {
        return npp_fail(error, "%s", strerror(errno));
    }
    if (fread(file->start, 1, sizeof file->start, file->stream) == 0 ||
        fseek(file->stream, 0, SEEK_SET) != 0) {
        npp_error_set(error, "%s", strerror(errno));
        (void)fclose(file->stream);
        return false;
    }
    return true;
}

const char *npp_media_guess(const NppMediaFile *file) {
    static const struct {
        int offset;
        const char *mark, *name;
    } kinds[] = {
        {0, "\xff\xd8\xff", "a JPEG image"},
        {0, "\x89PNG", "a PNG image"},
        {8, "WEBP", "a WebP image"},
        {0, "GIF8", "a GIF image"},
        {0, "BM", "a BMP image"},
        {0, "II*", "a TIFF image"},
        {4, "ftyphei", "a HEIC image"},
        {4, "ftypavi", "an AVIF image"},
        {4, "ftyp", "an MP4 or M4A file"},
        {0, "\x1a\x45\xdf\xa3", "a WebM file"},
        {8, "WAVE", "a WAV file"},
        {0, "%PDF", "a PDF file"},
        {0, "version https://git-lfs", "a Git LFS pointer"},
        {0, "<", "a web page or other markup"},
    };
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (memcmp(file->start + kinds[i].offset, kinds[i].mark, strlen(kinds[i].mark)) == 0) {
            return kinds[i].name;
        }
    }
    return "of an unknown kind";
}

bool npp_media_checksum(const char *path, uint32_t *checksum, NppError *error) {
    NppMediaFile file;
    if (!npp_media_open(path, &file, error)) {
        return false;
    }
    uint8_t block[1 << 16];
    size_t count = sizeof block;
    for (*checksum = 0; count == sizeof block;) {
        count = fread(block, 1, sizeof block, file.stream);
        *checksum = (uint32_t)crc32(*checksum, block, (unsigned)count);
    }
    bool ok = !ferror(file.stream) || npp_fail(error, "%s", strerror(errno));
    (void)fclose(file.stream);
    return ok;
}
