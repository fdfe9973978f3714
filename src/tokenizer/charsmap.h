/* SentencePiece's compiled normalization rules, which tokenizer.json calls "Precompiled". */
#ifndef NPP_TOKENIZER_CHARSMAP_H
#define NPP_TOKENIZER_CHARSMAP_H

#include "tokenizer/text.h"

/* Starts zeroed. */
typedef struct {
    NppGrowable blob;      /* the trie's size in 4 bytes, the trie, then the replacements */
    const uint32_t *units; /* the trie, in the double-array layout of Darts */
    size_t unit_count;
    NppText replacements; /* each ends with a zero byte */
    bool is_plain[128];   /* ASCII that no rule replaces on its own */
    bool is_greedy;       /* set by the caller: the longest rule wins, as in SentencePiece itself */
} NppCharsmap;

bool npp_charsmap_read(NppCharsmap *charsmap, NppText base64, NppError *error);

/* False if the rules are sure to leave the text as it is. */
bool npp_charsmap_may_change(const NppCharsmap *charsmap, NppText text);

/* Fills `edits` with the rewritten text, as at most `limit` NppEdit. */
bool npp_charsmap_apply(const NppCharsmap *charsmap, NppText text, size_t limit, NppGrowable *edits,
                        NppError *error);

void npp_charsmap_free(NppCharsmap *charsmap);

#endif
