/* Pictures with a byte for each sample: from files, from text, and at other sizes. */
#ifndef NPP_IMAGE_H
#define NPP_IMAGE_H

#include "error.h"

#include <stddef.h>
#include <stdint.h>

enum { NPP_IMAGE_MOST_PIXELS = 128 << 20, NPP_IMAGE_MOST_SIDE = 65535 };

typedef struct {
    int height, width, channels;
    uint8_t *pixels; /* [height, width, channels], owned */
} NppImage;

/* Refuses a size past the limits. The pixels are zeros. */
bool npp_image_allocate(NppImage *image, NppError *error);
bool npp_image_check_size(int64_t height, int64_t width, NppError *error);
void npp_image_free(NppImage *image);

typedef struct {
    int height, width; /* once it is upright */
    size_t work_bytes; /* the most that decoding it takes */
} NppImageFacts;

/* Reads a JPEG or a PNG as upright RGB. With no `image` it is only checked, to its last byte. */
bool npp_image_read(const char *path, NppImage *image, NppImageFacts *facts, NppError *error);

/* What a decoder gives, all of which is the caller's to free, after a failure too. */
typedef struct {
    bool is_checking; /* then `image` gets its size, and no pixels */
    NppImage image;   /* RGB, as stored */
    int orientation;  /* as in EXIF; 0 if the file has none */
    size_t work_bytes;
} NppDecoded;

bool npp_jpeg_decode(FILE *file, NppDecoded *decoded, NppError *error);
bool npp_png_decode(FILE *file, NppDecoded *decoded, NppError *error);
/* The block starts with "Exif\0\0". 0 if it has no orientation. */
int npp_exif_orientation(const uint8_t *block, size_t size);

/* Black lines of UTF-8 on white, as RGB, laid out as in the header of a Pix2Struct question. */
bool npp_text_render(const char *font, const char *text, NppImage *image, NppError *error);

/* Pillow's numbers, which preprocessor_config.json uses. */
typedef enum {
    NPP_NEAREST,
    NPP_LANCZOS,
    NPP_BILINEAR,
    NPP_BICUBIC,
    NPP_BOX,
    NPP_HAMMING
} NppFilter;

/* Resizes in place. Both libraries round to bytes after each of two passes, but Pillow's weights
 * have 22 bits and torchvision's 16. */
bool npp_image_resize(NppImage *image, int height, int width, NppFilter filter, bool as_pillow,
                      NppError *error);
/* Bilinear, with no rounding. The caller frees the result: [height, width, channels]. */
float *npp_image_resize_exactly(const NppImage *image, int height, int width, NppError *error);

/* a * b / 255, rounded. */
static inline uint8_t npp_byte_product(unsigned a, unsigned b) {
    unsigned product = a * b + 128;
    return (uint8_t)((product + (product >> 8)) >> 8);
}

#endif
