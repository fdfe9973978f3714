/* From a file to a model's input. */
#include "media/recipe.h"

#include "base/list.h"
#include "media/file.h"

#include <math.h>
#include <string.h>

size_t npp_recipe_count(const NppRecipe *recipe) {
    NppArea patch = recipe->patch;
    switch (recipe->kind) {
    case NPP_PATCHES:
        return (size_t)(recipe->resized.height / patch.height) *
               (recipe->resized.width / patch.width) * (2 + (size_t)patch.height * patch.width * 3);
    case NPP_SAMPLES:
        return (size_t)recipe->padded_count;
    case NPP_LOG_MEL:
        return (size_t)(recipe->padded_count / recipe->mel.hop_length) * recipe->mel.mels;
    default:
        return (size_t)recipe->channels * recipe->padded.height * recipe->padded.width;
    }
}

/* By the weights of ITU-R 601, in Pillow's fixed point. */
static void make_grey(NppImage *image) {
    for (size_t i = 0; i < (size_t)image->height * image->width; i++) {
        const uint8_t *rgb = image->pixels + 3 * i;
        image->pixels[i] = (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
    }
    image->channels = 1;
}

static void make_binary(NppImage *image) {
    size_t count = (size_t)image->height * image->width * image->channels;
    uint8_t brightest = 0;
    for (size_t i = 0; i < count; i++) {
        brightest = image->pixels[i] > brightest ? image->pixels[i] : brightest;
    }
    for (size_t i = 0; i < count; i++) {
        image->pixels[i] = 2 * image->pixels[i] > brightest;
    }
}

static bool make_pixels(const NppRecipe *recipe, NppImage *image, float *values, NppError *error) {
    if (recipe->channels == 1) {
        make_grey(image);
    }
    if (recipe->kind == NPP_MASK) {
        make_binary(image);
    }
    if (!npp_image_resize(image, recipe->resized.height, recipe->resized.width, recipe->filter,
                          recipe->as_pillow, error)) {
        return false;
    }
    int top = (image->height - recipe->cropped.height) / 2;
    int left = (image->width - recipe->cropped.width) / 2;
    for (int channel = 0; channel < image->channels; channel++) {
        for (int y = 0; y < recipe->cropped.height; y++) {
            float *to =
                values + ((size_t)channel * recipe->padded.height + y) * recipe->padded.width;
            for (int x = 0; x < recipe->cropped.width; x++) {
                bool is_inside = top + y >= 0 && top + y < image->height && left + x >= 0 &&
                                 left + x < image->width;
                int64_t at = ((int64_t)(top + y) * image->width + left + x) * image->channels;
                float byte = is_inside ? (float)image->pixels[at + channel] : 0;
                to[x] = byte * recipe->scale[channel] + recipe->shift[channel];
            }
        }
    }
    return true;
}

static bool add_header(const NppRecipe *recipe, NppImage *image, NppError *error) {
    NppArea above = recipe->header_area;
    NppArea below = recipe->below_area;
    NppImage header = {0};
    NppImage both = {above.height + below.height, below.width, 3, NULL};
    bool ok = npp_text_render(recipe->font, recipe->header, &header, error) &&
              npp_image_resize(&header, above.height, both.width, NPP_BICUBIC, true, error) &&
              npp_image_resize(image, below.height, both.width, NPP_BICUBIC, true, error) &&
              npp_image_allocate(&both, error);
    if (ok) {
        size_t line = (size_t)both.width * 3;
        memcpy(both.pixels, header.pixels, above.height * line);
        memcpy(both.pixels + above.height * line, image->pixels, below.height * line);
        npp_image_free(image);
        *image = both;
    }
    npp_image_free(&header);
    return ok;
}

/* The deviation is a sample's, and at least 1 / sqrt(count). */
static void measure(const NppImage *image, float *mean, float *deviation) {
    size_t count = (size_t)image->height * image->width * 3;
    uint64_t sum = 0;
    uint64_t squares = 0;
    for (size_t i = 0; i < count; i++) {
        sum += image->pixels[i];
        squares += (uint64_t)image->pixels[i] * image->pixels[i];
    }
    double average = (double)sum / (double)count;
    double variance = ((double)squares - average * (double)sum) / (double)(count - 1);
    *mean = (float)average;
    *deviation = (float)sqrt(fmax(variance, 1 / (double)count));
}

static bool make_patches(const NppRecipe *recipe, NppImage *image, float *values, NppError *error) {
    if (recipe->header && !add_header(recipe, image, error)) {
        return false;
    }
    float mean = 0;
    float deviation = 1;
    if (recipe->standardizes) {
        measure(image, &mean, &deviation);
    }
    NppArea area = recipe->resized;
    NppArea patch = recipe->patch;
    float *pixels = npp_image_resize_exactly(image, area.height, area.width, error);
    if (!pixels) {
        return false;
    }
    for (int row = 0; row < area.height / patch.height; row++) {
        for (int column = 0; column < area.width / patch.width; column++) {
            *values++ = (float)row + 1;
            *values++ = (float)column + 1;
            for (int y = row * patch.height; y < (row + 1) * patch.height; y++) {
                const float *from =
                    pixels + ((size_t)y * area.width + (size_t)column * patch.width) * 3;
                for (int x = 0; x < patch.width * 3; x++) {
                    *values++ = (from[x] - mean) / deviation;
                }
            }
        }
    }
    free(pixels);
    return true;
}

static bool read_padded(const NppRecipe *recipe, float *samples, NppError *error) {
    for (int64_t i = recipe->count; i < recipe->padded_count; i++) {
        samples[i] = recipe->padding;
    }
    return npp_sound_read(recipe->path, recipe->mel.rate, recipe->first, recipe->count, samples,
                          error);
}

static bool make_log_mel(const NppRecipe *recipe, float *values, NppError *error) {
    float *samples = npp_zeroed(recipe->padded_count, sizeof(float), error);
    bool ok = samples && read_padded(recipe, samples, error) &&
              npp_log_mel(&recipe->mel, samples, recipe->padded_count, values, error);
    free(samples);
    return ok;
}

bool npp_recipe_follow(const NppRecipe *recipe, float *values, NppError *error) {
    uint32_t checksum = 0;
    if (!npp_media_checksum(recipe->path, &checksum, error)) {
        return false;
    }
    if (checksum != recipe->checksum) {
        return npp_fail(error, "it has changed since the data was loaded");
    }
    if (recipe->kind == NPP_SAMPLES || recipe->kind == NPP_LOG_MEL) {
        return (recipe->kind == NPP_SAMPLES ? read_padded : make_log_mel)(recipe, values, error);
    }
    NppImage image = {0};
    NppImageFacts facts;
    bool ok =
        npp_image_read(recipe->path, &image, &facts, error) &&
        (recipe->kind == NPP_PATCHES ? make_patches : make_pixels)(recipe, &image, values, error);
    npp_image_free(&image);
    return ok;
}
