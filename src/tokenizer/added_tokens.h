/* Added tokens: strings such as "</s>" that are cut out of the text before the model sees it. */
#ifndef NPP_TOKENIZER_ADDED_TOKENS_H
#define NPP_TOKENIZER_ADDED_TOKENS_H

#include "tokenizer/piece.h"
#include "tokenizer/trie.h"
#include "tokenizer/vocabulary.h"

typedef struct {
    bool single_word;    /* matches only where no word character touches it */
    bool lstrip, rstrip; /* swallows the white space on that side */
    bool normalized;     /* is sought in normalized text, not in the raw text */
    bool special;        /* can be left out when decoding */
} NppTokenFlags;

/* Starts zeroed. */
typedef struct {
    NppVocabulary contents; /* as written in the file */
    NppGrowable tokens;     /* in the order of addition */
    NppGrowable indices;    /* by id, int32_t: 1 + the place in `tokens`, or 0 */
    NppGrowable patterns;   /* the bytes that the tokens match */
    NppTrie tries[2];       /* by `normalized`; emptied by an addition, built by a search */
} NppAddedTokens;

/* Adds a token, or changes the flags of one that has this content and id. `pattern` is the
 * content, normalized if the flags say so. */
bool npp_added_tokens_add(NppAddedTokens *added, NppText content, NppText pattern, int32_t id,
                          NppTokenFlags flags, NppError *error);

/* The flags of the token with this id, and its pattern. False if there is no such token. */
bool npp_added_tokens_get(const NppAddedTokens *added, int32_t id, NppText *pattern,
                          NppTokenFlags *flags);

/* Receives an added token and the stretch that it covers, or -1 and a stretch between tokens. */
typedef bool (*NppAddedSink)(void *context, int32_t id, NppPiece piece, NppError *error);

/* Finds the raw or the normalized tokens in `piece`, leftmost and longest first. */
bool npp_added_tokens_split(NppAddedTokens *added, bool normalized, NppPiece piece,
                            NppAddedSink sink, void *context, NppError *error);

void npp_added_tokens_free(NppAddedTokens *added);

#endif
