/* How one file becomes a model's input. Lua works out every size; this only follows them. */
#ifndef NPP_RECIPE_H
#define NPP_RECIPE_H

#include "media/image.h"
#include "media/sound.h"

typedef enum {
    NPP_PIXELS,  /* [channels, padded.height, padded.width] */
    NPP_MASK,    /* the same, with 1 where the picture is over half its brightest, and else 0 */
    NPP_PATCHES, /* [patches, 2 + a patch's samples]: its row and column from 1, then its pixels */
    NPP_SAMPLES, /* [padded_count] */
    NPP_LOG_MEL, /* [mels, padded_count / hop_length] */
} NppRecipeKind;

typedef struct {
    int height, width;
} NppArea;

typedef struct {
    NppRecipeKind kind;
    char *path;        /* the strings are owned */
    uint32_t checksum; /* of the file, when it was checked */

    int channels; /* 1 or 3 */
    NppFilter filter;
    bool as_pillow;
    NppArea resized, cropped, padded; /* a crop is centred, and a larger one adds black */
    float scale[3], shift[3];         /* from a byte to its value */

    NppArea patch;
    bool standardizes;               /* by the picture's own mean and deviation */
    char *header, *font;             /* text to go above the picture; or NULL */
    NppArea header_area, below_area; /* what the two are resized to, equally wide */

    NppMelSettings mel; /* its rate is that of plain samples too */
    int64_t first, count, padded_count;
    float padding;
} NppRecipe;

/* How many floats it makes. */
size_t npp_recipe_count(const NppRecipe *recipe);
/* `values` starts as zeros. */
bool npp_recipe_follow(const NppRecipe *recipe, float *values, NppError *error);

#endif
