/* Reading the parts of a tokenizer's description, which has the layout of tokenizer.json. */
#ifndef NPP_TOKENIZER_DESCRIPTION_H
#define NPP_TOKENIZER_DESCRIPTION_H

#include "tokenizer/text.h"

#include <jansson.h>

enum {
    NPP_TOKEN_ID_LIMIT = 1 << 22, /* so that a damaged file cannot ask for a huge table */
    NPP_TOKEN_BYTE_LIMIT = 1024,  /* bounds the work at each position of a text */
    NPP_STEP_LIMIT = 32,          /* in one stage */
};

/* A JSON string's bytes; empty for any other value. */
NppText npp_description_text(const json_t *string);

/* The field, or NULL if it is absent or null. */
const json_t *npp_description_field(const json_t *object, const char *key);

/* Reads a boolean field into `flag`, which keeps its value if the field is absent. */
bool npp_description_flag(const json_t *object, const char *key, bool *flag, NppError *error);

/* Copies a string field of at most NPP_TOKEN_BYTE_LIMIT bytes into the empty `text`. If the field
 * is absent, `fallback` stands in, or if that is NULL it is an error. */
bool npp_description_string(const json_t *object, const char *key, const char *fallback,
                            NppGrowable *text, NppError *error);

/* Reads an integer field from 0 to `limit` into `count`, which keeps its value if it is absent. */
bool npp_description_count(const json_t *object, const char *key, size_t limit, size_t *count,
                           NppError *error);

/* Metaspace's options, which its pre-tokenizer and its decoder share. */
typedef enum { NPP_PREPEND_ALWAYS, NPP_PREPEND_FIRST, NPP_PREPEND_NEVER } NppPrependScheme;
bool npp_description_metaspace(const json_t *step, NppGrowable *replacement,
                               NppPrependScheme *scheme, NppError *error);

bool npp_description_id(const json_t *number, int32_t *id, NppError *error);

/* Adds a zeroed step of `size` bytes to a stage's list, unless that is full. */
void *npp_description_add_step(NppGrowable *steps, size_t size, NppError *error);

typedef bool (*NppStepReader)(void *stage, const char *type, const json_t *step, NppError *error);

/* Calls `read` for each step of a stage. `description` is NULL (no steps), one step, or a
 * "Sequence" that lists steps under `list_key`. */
bool npp_description_steps(const json_t *description, const char *list_key, NppStepReader read,
                           void *stage, NppError *error);

#endif
