/* Text to ids and back, with the results of the `tokenizers` library:
 *
 *   raw added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> model
 *     -> post-processor,      and back through the decoder.
 *
 * A tokenizer keeps scratch memory, so only one thread may use it at a time. */
#ifndef NPP_TOKENIZER_H
#define NPP_TOKENIZER_H

#include "tokenizer/added_tokens.h"
#include "tokenizer/model.h"

typedef struct NppTokenizer NppTokenizer;

/* `description` has the layout of tokenizer.json, and is not kept. A part that is not supported
 * is an error that names it. "truncation" and "padding" are the caller's business. */
NppTokenizer *npp_tokenizer_new(const json_t *description, NppError *error);
void npp_tokenizer_free(NppTokenizer *tokenizer);

/* For a description whose framing tokens get their ids only when they are added. */
bool npp_tokenizer_set_post_processor(NppTokenizer *tokenizer, const json_t *description,
                                      NppError *error);

/* The id of the next new token. As in the reference, it is taken if the model's ids have gaps. */
int32_t npp_tokenizer_next_id(const NppTokenizer *tokenizer);

/* Adds a token described as in "added_tokens". It keeps its id if it has one, and otherwise gets
 * the next one. */
bool npp_tokenizer_add(NppTokenizer *tokenizer, const json_t *token, NppError *error);

/* The token's id, or -1. `is_added` tells whether it is an added token. */
int32_t npp_tokenizer_find(const NppTokenizer *tokenizer, NppText token, bool *is_added);

/* The token's text, whose `bytes` are NULL if the id has none. `flags` is set only for an added
 * token, and `is_added` says so. */
NppText npp_tokenizer_token(const NppTokenizer *tokenizer, int32_t id, bool *is_added,
                            NppTokenFlags *flags);

/* One more than the highest id, added tokens included. */
size_t npp_tokenizer_size(const NppTokenizer *tokenizer);

typedef struct {
    NppText texts[2]; /* the second one's `bytes` are NULL unless there is a pair */
    bool add_special_tokens;
    bool offsets; /* without it, the tokens' spans mean nothing */
} NppEncodeRequest;

/* The results of these two belong to the tokenizer, and last until its next call. */
bool npp_tokenizer_encode(NppTokenizer *tokenizer, const NppEncodeRequest *request,
                          const NppToken **tokens, size_t *count, NppError *error);
/* Skips ids that have no token, since a model's head may be wider than its vocabulary. */
bool npp_tokenizer_decode(NppTokenizer *tokenizer, const int32_t *ids, size_t count,
                          bool skip_special_tokens, NppText *text, NppError *error);

#endif
