/* The model stage: turns one word into tokens. Each kind of model fills in this table. */
#ifndef NPP_TOKENIZER_MODEL_H
#define NPP_TOKENIZER_MODEL_H

#include "tokenizer/piece.h"
#include "tokenizer/trie.h"
#include "tokenizer/vocabulary.h"

#include <jansson.h>

typedef struct {
    int32_t id;
    NppSpan span; /* from a model, within the word; in the end, within the caller's text */
    uint16_t type_id;
    uint16_t part; /* 1 for the text, 2 for its pair, 0 for a token that frames them */
} NppToken;

typedef struct NppTokenModel NppTokenModel;
struct NppTokenModel {
    NppVocabulary vocabulary;
    /* Appends the NppToken of a word, which is not empty and has less than 2 GiB. */
    bool (*encode)(NppTokenModel *model, NppText word, NppGrowable *tokens, NppError *error);
    void (*release)(NppTokenModel *model);
};

/* From the "model" object of a description. */
NppTokenModel *npp_model_new(const json_t *description, NppError *error);

/* The rest is for the models themselves. */
NppTokenModel *npp_bpe_new(const json_t *description, NppError *error);
NppTokenModel *npp_unigram_new(const json_t *description, NppError *error);
NppTokenModel *npp_wordpiece_new(const json_t *description, NppError *error);

static inline bool npp_model_emit(NppGrowable *tokens, int32_t id, size_t start, size_t end,
                                  NppError *error) {
    NppToken token = {.id = id, .span = {(uint32_t)start, (uint32_t)end}};
    return npp_growable_append(tokens, &token, sizeof token, error);
}

/* Reads a "vocab" that maps tokens to ids, and the id of "unk_token", or -1 if there is none. */
bool npp_model_read_vocabulary(NppTokenModel *model, const json_t *description, int32_t *unknown_id,
                               NppError *error);

/* A trie of the vocabulary, whose values are ids. */
bool npp_model_build_trie(const NppTokenModel *model, NppTrie *trie, NppError *error);

/* The ids of "<0x00>" to "<0xFF>", which spell what the vocabulary lacks; -1 for a missing one. */
void npp_model_find_bytes(const NppTokenModel *model, int32_t byte_ids[256]);
bool npp_model_has_bytes(const int32_t byte_ids[256], NppText text);

#endif
