/* JPEG, through libjpeg-turbo, with the colours that Pillow gives. */
#include "media/image.h"

#include <jpeglib.h>

#include <jerror.h>
#include <setjmp.h>
#include <string.h>

enum { MOST_SCANS = 500 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf exit;
    NppError *error;
} Decoder;

static void fail(j_common_ptr jpeg) {
    Decoder *decoder = (Decoder *)jpeg;
    char text[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, text);
    if (jpeg->err->msg_code == JWRN_JPEG_EOF) {
        npp_error_set(decoder->error, "the JPEG is cut short");
    } else {
        npp_error_set(decoder->error, "the JPEG cannot be read: %s", text);
    }
    longjmp(decoder->exit, 1);
}

/* After these warnings the library would fill in grey. The others lose no pixels. */
static void warn(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
        fail(jpeg);
    }
}

static void count_scans(j_common_ptr jpeg) {
    Decoder *decoder = (Decoder *)jpeg;
    if (decoder->jpeg.input_scan_number > MOST_SCANS) {
        npp_error_set(decoder->error, "the JPEG is past the limit of %d scans", MOST_SCANS);
        longjmp(decoder->exit, 1);
    }
}

/* Inks are stored inverted, as Photoshop writes them. */
static void inks_to_rgb(const uint8_t *inks, int width, uint8_t *rgb) {
    for (int x = 0; x < width; x++, inks += 4) {
        for (int channel = 0; channel < 3; channel++) {
            *rgb++ = inks[3] - npp_byte_product(255 - inks[channel], inks[3]);
        }
    }
}

static bool read_pixels(Decoder *decoder, FILE *file, NppDecoded *decoded) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    NppImage *image = &decoded->image;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &decoder->progress;
    jpeg_stdio_src(jpeg, file);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(jpeg, TRUE);
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next) {
        if (!decoded->orientation && marker->data_length > 6 && !memcmp(marker->data, "Exif", 5)) {
            decoded->orientation = npp_exif_orientation(marker->data, marker->data_length);
        }
    }
    image->height = (int)jpeg->image_height;
    image->width = (int)jpeg->image_width;
    if (!(decoded->is_checking ? npp_image_check_size(image->height, image->width, decoder->error)
                               : npp_image_allocate(image, decoder->error))) {
        return false;
    }
    for (int i = 0; jpeg_has_multiple_scans(jpeg) && i < jpeg->num_components; i++) {
        const jpeg_component_info *part = &jpeg->comp_info[i];
        decoded->work_bytes += sizeof(JBLOCK) * part->width_in_blocks * part->height_in_blocks;
    }
    bool has_inks = jpeg->num_components == 4;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg->scale_denom = decoded->is_checking ? 8 : 1; /* which still reads every bit */
    jpeg_start_decompress(jpeg);
    JSAMPARRAY spare =
        jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * 4, 1);
    while (jpeg->output_scanline < jpeg->output_height) {
        size_t offset = (size_t)jpeg->output_scanline * image->width * 3;
        JSAMPROW line = decoded->is_checking ? spare[0] : image->pixels + offset;
        jpeg_read_scanlines(jpeg, has_inks ? spare : &line, 1);
        if (has_inks && !decoded->is_checking) {
            inks_to_rgb(spare[0], image->width, line);
        }
    }
    return true;
}

static bool try_reading(Decoder *decoder, FILE *file, NppDecoded *decoded) {
    if (setjmp(decoder->exit)) {
        return false;
    }
    return read_pixels(decoder, file, decoded);
}

bool npp_jpeg_decode(FILE *file, NppDecoded *decoded, NppError *error) {
    Decoder decoder = {.error = error, .progress.progress_monitor = count_scans};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = fail;
    decoder.errors.emit_message = warn;
    bool ok = try_reading(&decoder, file, decoded);
    jpeg_destroy_decompress(&decoder.jpeg);
    return ok;
}
