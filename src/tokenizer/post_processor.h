/* The post-processor stage: the special tokens around a text or a pair, and their type ids. */
#ifndef NPP_TOKENIZER_POST_PROCESSOR_H
#define NPP_TOKENIZER_POST_PROCESSOR_H

#include "tokenizer/model.h"

/* Starts zeroed, and is then read, even from no description. */
typedef struct {
    /* For one text and for two, lists of NppToken. One whose `part` is not 0 stands for all the
     * tokens of that text. */
    NppGrowable templates[2];
    bool trims_offsets;
    bool keeps_prefix_space; /* trimming spares a single space that starts the text */
} NppPostProcessor;

bool npp_post_processor_read(NppPostProcessor *processor, const json_t *description,
                             NppError *error);

/* Takes out of a token's span as many characters of `text` as its `spelling` has spaces at each
 * end. */
void npp_post_processor_trim(const NppPostProcessor *processor, NppText text, NppText spelling,
                             bool is_first, NppSpan *span);

void npp_post_processor_free(NppPostProcessor *processor);

#endif
