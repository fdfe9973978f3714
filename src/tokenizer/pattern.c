/* Finding matches. Regular expressions are Oniguruma's, as in the reference. */
#include "tokenizer/pattern.h"

#include "tokenizer/description.h"

#include <limits.h>

/* A pattern comes with a checkpoint, so its work is bounded by the size of the text. Backtracking
 * may be quadratic up to a point, as that of "\s+$" is in a run of spaces. */
enum { FREE_RETRIES = 4096, RETRIES_PER_BYTE = 4096, QUADRATIC_BYTES = 20000 };
enum { STACK_ENTRIES = 1 << 20, STACK_ENTRIES_PER_BYTE = 16 };

static size_t retry_budget(size_t bytes) {
    size_t side = bytes < QUADRATIC_BYTES ? bytes : QUADRATIC_BYTES;
    return RETRIES_PER_BYTE * (bytes + 16) + 8 * side * side;
}

static bool fail_with_status(int status, OnigErrorInfo *details, NppError *error) {
    OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(reason, status, details);
    return npp_fail(error, "the pattern failed: %s", (const char *)reason);
}

bool npp_pattern_compile(NppPattern *pattern, NppText regex, NppError *error) {
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    onig_initialize(&encoding, 1); /* does nothing the second time */
    const OnigUChar *source = (const OnigUChar *)regex.bytes;
    OnigErrorInfo details = {0};
    int status = onig_new(&pattern->regex, source, source + regex.size, ONIG_OPTION_NONE, encoding,
                          ONIG_SYNTAX_DEFAULT, &details);
    if (status != ONIG_NORMAL) {
        return fail_with_status(status, &details, error);
    }
    pattern->match = onig_region_new();
    pattern->limits = onig_new_match_param();
    return (pattern->match && pattern->limits) || npp_fail(error, "out of memory");
}

bool npp_pattern_read(NppPattern *pattern, const json_t *step, NppError *error) {
    const json_t *choice = json_object_get(step, "pattern");
    const json_t *regex = json_object_get(choice, "Regex");
    if (json_is_string(regex)) {
        return npp_pattern_compile(pattern, npp_description_text(regex), error);
    }
    if (!json_is_string(json_object_get(choice, "String"))) {
        return npp_fail(error, "'pattern' must hold a Regex or a String");
    }
    return npp_description_string(choice, "String", NULL, &pattern->literal, error);
}

void npp_pattern_free(NppPattern *pattern) {
    onig_free(pattern->regex);
    if (pattern->match) {
        onig_region_free(pattern->match, 1);
    }
    if (pattern->limits) {
        onig_free_match_param(pattern->limits);
    }
    npp_growable_free(&pattern->literal);
}

/* Oniguruma does not tell what a search took, so one that runs out starts over with more, and
 * `budget` pays for that. */
static int search(const NppPattern *pattern, NppText text, size_t start, size_t *budget) {
    const OnigUChar *first = (const OnigUChar *)text.bytes;
    const OnigUChar *last = first + text.size;
    size_t entries = STACK_ENTRIES + STACK_ENTRIES_PER_BYTE * text.size;
    onig_set_match_stack_limit_size_of_match_param(pattern->limits,
                                                   entries < INT_MAX ? (unsigned)entries : INT_MAX);
    for (size_t retries = FREE_RETRIES;; *budget -= retries) {
        onig_set_retry_limit_in_search_of_match_param(pattern->limits, retries);
        int status = onig_search_with_param(pattern->regex, first, last, first + start, last,
                                            pattern->match, ONIG_OPTION_NONE, pattern->limits);
        retries *= 4;
        if (status != ONIGERR_RETRY_LIMIT_IN_SEARCH_OVER || retries > *budget) {
            return status;
        }
    }
}

/* The first match from `*start` on. Returns 1, 0 if there is none, or -1 after an error. */
static int find(const NppPattern *pattern, NppText text, size_t *start, size_t *end, size_t *budget,
                NppError *error) {
    if (pattern->test) {
        for (*end = *start; *end < text.size; *start = *end) {
            if (pattern->test(npp_text_next(text, end))) {
                return 1;
            }
        }
        return 0;
    }
    if (!pattern->regex) {
        NppText literal = npp_growable_text(&pattern->literal);
        const char *found =
            memmem(text.bytes + *start, text.size - *start, literal.bytes, literal.size);
        *start = found ? (size_t)(found - text.bytes) : 0;
        *end = *start + literal.size;
        return found != NULL;
    }
    int status = search(pattern, text, *start, budget);
    if (status < 0) {
        return status == ONIG_MISMATCH ? 0 : (fail_with_status(status, NULL, error), -1);
    }
    /* \K in a look-behind can report a start before the place where the search began. */
    size_t reported = (size_t)pattern->match->beg[0];
    *end = (size_t)pattern->match->end[0];
    *start = reported > *start ? reported : *start;
    return 1;
}

bool npp_pattern_scan(const NppPattern *pattern, NppText text, NppMatchSink sink, void *context,
                      NppError *error) {
    size_t done = 0, budget = retry_budget(text.size);
    bool has_matched = false;
    for (size_t position = 0; text.size > 0;) {
        size_t start = position;
        size_t end = 0;
        int found = find(pattern, text, &start, &end, &budget, error);
        if (found < 0) {
            return false;
        }
        if (!found) {
            break;
        }
        if (has_matched && end <= done) { /* an empty match may not touch the last one */
            if (position == text.size) {
                break;
            }
            npp_text_next(text, &position);
            continue;
        }
        if ((start > done && !sink(context, start, false, error)) ||
            !sink(context, end, true, error)) {
            return false;
        }
        has_matched = true;
        position = done = end;
    }
    return done == text.size || sink(context, text.size, false, error);
}

typedef struct {
    NppText content;
    NppPiece source;
    NppRewrite *output;
    size_t done;
} Replacer;

static bool replace_match(void *context, size_t end, bool is_match, NppError *error) {
    Replacer *replacer = context;
    size_t start = replacer->done;
    replacer->done = end;
    return is_match ? npp_rewrite_put(replacer->output, replacer->content, replacer->source,
                                      end > 0 ? end - 1 : 0, error)
                    : npp_rewrite_copy(replacer->output, replacer->source, start, end, error);
}

bool npp_pattern_replace(const NppPattern *pattern, NppText content, NppPiece source,
                         NppRewrite *output, NppError *error) {
    Replacer replacer = {content, source, output, 0};
    return npp_pattern_scan(pattern, source.text, replace_match, &replacer, error);
}
