/* PNG, through libpng. As in Pillow, alpha is dropped and no gamma is applied. */
#include "media/image.h"

#include "base/list.h"

#include <png.h>
#include <string.h>

static void fail(png_structp png, png_const_charp text) {
    FILE *file = png_get_io_ptr(png);
    if (file && feof(file)) {
        npp_error_set(png_get_error_ptr(png), "the PNG is cut short");
    } else {
        npp_error_set(png_get_error_ptr(png), "the PNG cannot be read: %s", text);
    }
    png_longjmp(png, 1);
}

/* Its warnings are about chunks that hold no pixels. */
static void warn(png_structp png, png_const_charp text) {
    (void)png;
    (void)text;
}

static bool read_orientation(png_structp png, png_infop info, NppDecoded *decoded) {
    static const char mark[6] = "Exif\0";
    png_uint_32 size = 0;
    png_bytep exif = NULL;
    if (!png_get_eXIf_1(png, info, &size, &exif)) {
        return true;
    }
    uint8_t *block = npp_zeroed(sizeof mark + size, 1, png_get_error_ptr(png));
    if (!block) {
        return false;
    }
    memcpy(block, mark, sizeof mark);
    memcpy(block + sizeof mark, exif, size);
    decoded->orientation = npp_exif_orientation(block, sizeof mark + size);
    free(block);
    return true;
}

static bool read_pixels(png_structp png, png_infop info, NppDecoded *decoded) {
    NppError *error = png_get_error_ptr(png);
    NppImage *image = &decoded->image;
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* ours have the better message */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, (png_const_bytep) "zTXt\0iTXt\0iCCP",
                                3);
    png_read_info(png, info);
    image->height = (int)png_get_image_height(png, info);
    image->width = (int)png_get_image_width(png, info);
    if (!(decoded->is_checking ? npp_image_check_size(image->height, image->width, error)
                               : npp_image_allocate(image, error))) {
        return false;
    }
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; pass++) {
        for (size_t y = 0; y < (size_t)image->height; y++) {
            png_read_row(png, image->pixels ? image->pixels + y * image->width * 3 : NULL, NULL);
        }
    }
    png_read_end(png, info);
    return read_orientation(png, info, decoded);
}

static bool try_reading(png_structp png, png_infop info, NppDecoded *decoded) {
    if (setjmp(png_jmpbuf(png))) {
        return false;
    }
    return read_pixels(png, info, decoded);
}

bool npp_png_decode(FILE *file, NppDecoded *decoded, NppError *error) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, fail, warn);
    png_infop info = png_create_info_struct(png);
    png_init_io(png, file);
    bool ok = info ? try_reading(png, info, decoded) : npp_fail(error, "not enough memory");
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}
