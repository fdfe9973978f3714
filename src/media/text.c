/* Text as a picture, through FreeType, placed as Pillow's basic layout places it. */
#include "media/image.h"

#include <ft2build.h>
#include FT_FREETYPE_H

#include <string.h>
#include <utf8proc.h>

enum { SIZE = 36, MARGIN = 5, LINE_GAP = 4 }; /* in pixels */

typedef struct {
    int right, bottom;
} Extent;

/* From FreeType's 64ths. */
static int to_pixels(FT_Pos length) {
    return (int)((length + 32) >> 6);
}

static void draw(const FT_Bitmap *glyph, int top, int left, NppImage *image) {
    for (int y = top < 0 ? -top : 0; y < (int)glyph->rows && top + y < image->height; y++) {
        for (int x = left < 0 ? -left : 0; x < (int)glyph->width && left + x < image->width; x++) {
            uint8_t *pixel = image->pixels + ((size_t)(top + y) * image->width + left + x) * 3;
            memset(pixel, npp_byte_product(*pixel, 255 - glyph->buffer[y * glyph->pitch + x]), 3);
        }
    }
}

static void extend(Extent *extent, int right, int bottom) {
    extent->right = right > extent->right ? right : extent->right;
    extent->bottom = bottom > extent->bottom ? bottom : extent->bottom;
}

/* Measures the text, and draws it too if the image has pixels. */
static bool lay_out(FT_Face face, const char *text, NppImage *image, Extent *extent,
                    NppError *error) {
    int ascent = to_pixels(face->size->metrics.ascender);
    int baseline = ascent;
    FT_Pos pen = 0;
    FT_UInt previous = 0;
    while (*text && extent->bottom <= NPP_IMAGE_MOST_SIDE && extent->right <= NPP_IMAGE_MOST_SIDE) {
        int32_t code = 0;
        utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text, -1, &code);
        if (length < 1) {
            return npp_fail(error, "the header's text is not UTF-8");
        }
        text += length;
        if (code == '\n') {
            baseline += ascent + LINE_GAP;
            pen = 0;
            previous = 0;
            continue;
        }
        FT_UInt index = FT_Get_Char_Index(face, code);
        FT_Vector kerning;
        if (previous && index && !FT_Get_Kerning(face, previous, index, 0, &kerning)) {
            pen += to_pixels(kerning.x); /* Pillow takes these whole pixels for 64ths */
        }
        FT_GlyphSlot glyph = face->glyph;
        if (FT_Load_Glyph(face, index, FT_LOAD_RENDER | FT_LOAD_NO_BITMAP) != 0 ||
            (glyph->bitmap.rows && glyph->bitmap.pixel_mode != FT_PIXEL_MODE_GRAY)) {
            return npp_fail(error, "the font cannot draw U+%04X", code);
        }
        int top = baseline - glyph->bitmap_top;
        int left = to_pixels(pen) + glyph->bitmap_left;
        if (image->pixels) {
            draw(&glyph->bitmap, MARGIN + top, MARGIN + left, image);
        }
        pen += glyph->metrics.horiAdvance;
        previous = index;
        extend(extent, to_pixels(pen), baseline);
        extend(extent, left + (int)glyph->bitmap.width, top + (int)glyph->bitmap.rows);
    }
    return true;
}

bool npp_text_render(const char *font, const char *text, NppImage *image, NppError *error) {
    FT_Library library = NULL;
    FT_Face face = NULL;
    Extent extent = {0, 0};
    *image = (NppImage){.channels = 3};
    bool ok = (FT_Init_FreeType(&library) == 0 && FT_New_Face(library, font, 0, &face) == 0 &&
               FT_Set_Pixel_Sizes(face, 0, SIZE) == 0) ||
              npp_fail(error, "the font %s cannot be read", font);
    ok = ok && lay_out(face, text, image, &extent, error);
    image->height = extent.bottom + 2 * MARGIN;
    image->width = extent.right + 2 * MARGIN;
    ok = ok && npp_image_allocate(image, error);
    if (ok) {
        memset(image->pixels, 255, (size_t)image->height * image->width * 3);
        ok = lay_out(face, text, image, &extent, error);
    }
    FT_Done_FreeType(library);
    return ok;
}
