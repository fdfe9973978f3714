/* An image file, known by its content, as an upright picture. */
#include "media/image.h"

#include "base/list.h"
#include "media/file.h"

#include <libexif/exif-data.h>
#include <string.h>

bool npp_image_check_size(int64_t height, int64_t width, NppError *error) {
    if (height < 1 || width < 1 || height > NPP_IMAGE_MOST_SIDE || width > NPP_IMAGE_MOST_SIDE ||
        height * width > NPP_IMAGE_MOST_PIXELS) {
        return npp_fail(error, "%lld x %lld pixels is past the limits: 1 to %d a side, %d in all",
                        (long long)width, (long long)height, NPP_IMAGE_MOST_SIDE,
                        NPP_IMAGE_MOST_PIXELS);
    }
    return true;
}

bool npp_image_allocate(NppImage *image, NppError *error) {
    if (!npp_image_check_size(image->height, image->width, error)) {
        return false;
    }
    image->pixels = npp_zeroed((size_t)image->height * image->width, image->channels, error);
    return image->pixels != NULL;
}

void npp_image_free(NppImage *image) {
    free(image->pixels);
    image->pixels = NULL;
}

int npp_exif_orientation(const uint8_t *block, size_t size) {
    ExifData *data = exif_data_new_from_data(block, (unsigned)size);
    if (!data) {
        return 0;
    }
    const ExifEntry *entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    ExifByteOrder order = exif_data_get_byte_order(data);
    ExifLong value = 0;
    if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2) {
        value = exif_get_short(entry->data, order);
    } else if (entry && entry->format == EXIF_FORMAT_LONG && entry->size >= 4) {
        value = exif_get_long(entry->data, order);
    }
    exif_data_unref(data);
    return value <= 8 ? (int)value : 0;
}

/* `upright` has its size and memory. Orientations from 5 up exchange the axes. */
static void turn(const NppImage *stored, int orientation, NppImage *upright) {
    bool flips_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    bool flips_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    uint8_t *to = upright->pixels;
    for (int row = 0; row < upright->height; row++) {
        for (int column = 0; column < upright->width; column++, to += 3) {
            size_t y = orientation >= 5 ? column : row;
            size_t x = orientation >= 5 ? row : column;
            y = flips_y ? stored->height - 1 - y : y;
            x = flips_x ? stored->width - 1 - x : x;
            memcpy(to, stored->pixels + (y * stored->width + x) * 3, 3);
        }
    }
}

static bool decode(const char *path, NppDecoded *decoded, NppError *error) {
    NppMediaFile file;
    if (!npp_media_open(path, &file, error)) {
        return false;
    }
    bool ok = false;
    if (memcmp(file.start, "\xff\xd8\xff", 3) == 0) {
        ok = npp_jpeg_decode(file.stream, decoded, error);
    } else if (memcmp(file.start, "\x89PNG", 4) == 0) {
        ok = npp_png_decode(file.stream, decoded, error);
    } else {
        npp_error_set(error, "it is %s, not a JPEG or a PNG", npp_media_guess(&file));
    }
    (void)fclose(file.stream);
    return ok;
}

bool npp_image_read(const char *path, NppImage *image, NppImageFacts *facts, NppError *error) {
    NppDecoded decoded = {.is_checking = !image, .image.channels = 3};
    bool ok = decode(path, &decoded, error);
    NppImage *stored = &decoded.image;
    bool is_turned = decoded.orientation > 1;
    bool is_sideways = decoded.orientation >= 5;
    size_t bytes = (size_t)stored->height * stored->width * 3;
    *facts = (NppImageFacts){
        .height = is_sideways ? stored->width : stored->height,
        .width = is_sideways ? stored->height : stored->width,
        .work_bytes =
            bytes + (is_turned && bytes > decoded.work_bytes ? bytes : decoded.work_bytes),
    };
    if (ok && image && !is_turned) {
        *image = *stored;
        return true;
    }
    if (ok && image) {
        *image = (NppImage){facts->height, facts->width, 3, NULL};
        ok = npp_image_allocate(image, error);
        if (ok) {
            turn(stored, decoded.orientation, image);
        }
    }
    npp_image_free(stored);
    return ok;
}
