/* A two-way table between the texts of tokens and their ids. */
#ifndef NPP_TOKENIZER_VOCABULARY_H
#define NPP_TOKENIZER_VOCABULARY_H

#include "tokenizer/text.h"

typedef struct NppVocabularySlot NppVocabularySlot;

/* Starts zeroed. */
typedef struct {
    size_t count;             /* of tokens; ids may have gaps */
    NppGrowable texts;        /* every token's bytes, end to end */
    NppGrowable spans;        /* by id, where its text lies in `texts` */
    NppVocabularySlot *slots; /* open addressing, at most half full */
    size_t slot_count;        /* a power of two */
} NppVocabulary;

/* Copies in a text. One that is there already is found under its new id from now on, and keeps the
 * old one for decoding. An id that is taken is an error. */
bool npp_vocabulary_add(NppVocabulary *vocabulary, NppText text, int32_t id, NppError *error);

/* The text's id, or -1. */
int32_t npp_vocabulary_find(const NppVocabulary *vocabulary, NppText text);

/* The id's text, valid until the next addition; its `bytes` are NULL if there is no such id. */
NppText npp_vocabulary_text(const NppVocabulary *vocabulary, int32_t id);

/* One more than the highest id. */
size_t npp_vocabulary_id_bound(const NppVocabulary *vocabulary);

void npp_vocabulary_free(NppVocabulary *vocabulary);

#endif
