/* Classes of characters and Unicode's normal forms, as the `tokenizers` library has them. */
#ifndef NPP_TOKENIZER_UNICODE_H
#define NPP_TOKENIZER_UNICODE_H

#include "tokenizer/text.h"

bool npp_unicode_is_space(int32_t code);       /* White_Space */
bool npp_unicode_is_word(int32_t code);        /* \w */
bool npp_unicode_is_number(int32_t code);      /* N */
bool npp_unicode_is_punctuation(int32_t code); /* P, and every visible ASCII sign */
bool npp_unicode_is_mark(int32_t code);        /* M */
bool npp_unicode_is_nonspacing(int32_t code);  /* Mn */
bool npp_unicode_is_control(int32_t code);     /* Cc, Cf and Co, but not tab, CR or LF */
bool npp_unicode_is_chinese(int32_t code);     /* BERT's list of ideographs */

enum { NPP_UNICODE_COMPOSED = 1, NPP_UNICODE_COMPATIBLE = 2 }; /* NFD is 0, and NFKC both */

/* False if the text is sure to be in that form already. */
bool npp_unicode_may_change(NppText text, int form);

/* Fills `edits` with the text's normal form, as NppEdit. */
bool npp_unicode_normalize(NppText text, int form, NppGrowable *edits, NppGrowable *scratch,
                           NppError *error);

#endif
