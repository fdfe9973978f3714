/* utf8proc supplies Unicode's data, except where the reference's is frozen at an old version: a
 * model has learnt the ids that those tables gave, so unicode_ranges.h repeats them. */
#include "tokenizer/unicode.h"

#include "tokenizer/piece.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    int32_t first, last;
} Range;

#include "tokenizer/unicode_ranges.h"

enum { LONGEST_DECOMPOSITION = 18, FIRST_MARK = 0x300 };

static bool is_within(const Range *ranges, size_t count, int32_t code) {
    size_t low = 0;
    while (count > 1) {
        size_t half = count / 2;
        low += ranges[low + half].first <= code ? half : 0;
        count -= half;
    }
    return ranges[low].first <= code && code <= ranges[low].last;
}

#define IS_IN(ranges, code) is_within(ranges, sizeof(ranges) / sizeof(Range), code)

bool npp_unicode_is_space(int32_t code) {
    if (code <= 0x85) {
        return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
    }
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

/* Letters, marks, decimal and letter numbers, connectors, the two joiners, and the enclosed Latin
 * letters, which are symbols but count as alphabetic. */
bool npp_unicode_is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D ||
           (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
           (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
}

bool npp_unicode_is_number(int32_t code) {
    if (code < 0x80) {
        return code >= '0' && code <= '9';
    }
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

bool npp_unicode_is_punctuation(int32_t code) {
    return !(code >= 'a' && code <= 'z') && IS_IN(PUNCTUATION, code);
}

bool npp_unicode_is_mark(int32_t code) {
    return code >= FIRST_MARK && IS_IN(MARKS, code);
}

bool npp_unicode_is_nonspacing(int32_t code) {
    return code >= FIRST_MARK && IS_IN(NONSPACING_MARKS, code);
}

bool npp_unicode_is_control(int32_t code) {
    return !(code >= ' ' && code <= '~') && IS_IN(CONTROLS, code);
}

bool npp_unicode_is_chinese(int32_t code) {
    return code >= CHINESE[0].first && IS_IN(CHINESE, code);
}

/* Otherwise the reference takes the character for a letter that no normal form touches. */
static bool takes_part(int32_t code) {
    return code >= 0x80 && IS_IN(NORMALIZED, code);
}

static int combining_class(int32_t code) {
    int value = code < FIRST_MARK ? 0 : utf8proc_get_property(code)->combining_class;
    return value != 0 && takes_part(code) ? value : 0;
}

bool npp_unicode_may_change(NppText text, int form) {
    unsigned char lowest = form == NPP_UNICODE_COMPOSED ? 0xCC : 0x80; /* 0xCC leads U+0300 */
    for (size_t i = 0; i < text.size; i++) {
        if ((unsigned char)text.bytes[i] >= lowest) {
            return true;
        }
    }
    return false;
}

static bool decompose(NppText text, int form, NppGrowable *edits, NppError *error) {
    int options = UTF8PROC_DECOMPOSE | (form & NPP_UNICODE_COMPATIBLE ? UTF8PROC_COMPAT : 0);
    for (size_t position = 0; position < text.size;) {
        int32_t parts[LONGEST_DECOMPOSITION];
        int32_t code = parts[0] = npp_text_next(text, &position);
        utf8proc_ssize_t count = 1;
        if (takes_part(code)) {
            count = utf8proc_decompose_char(code, parts, LONGEST_DECOMPOSITION,
                                            (utf8proc_option_t)options, NULL);
        }
        if (count < 0 || count > LONGEST_DECOMPOSITION) {
            return npp_fail(error, "cannot decompose U+%04X", (unsigned)code);
        }
        for (utf8proc_ssize_t i = 0; i < count; i++) {
            NppEdit edit = {parts[i], i == 0};
            if (!npp_growable_append(edits, &edit, sizeof edit, error)) {
                return false;
            }
        }
    }
    return true;
}

typedef struct {
    uint64_t order; /* combining class, then place */
    NppEdit edit;
} Mark;

static int compare_marks(const void *left, const void *right) {
    uint64_t a = ((const Mark *)left)->order;
    uint64_t b = ((const Mark *)right)->order;
    return (a > b) - (a < b);
}

/* utf8proc's own sort is quadratic in the length of the run. */
static bool sort_marks(NppEdit *run, size_t count, NppGrowable *scratch, NppError *error) {
    scratch->size = 0;
    Mark *marks = npp_growable_extend(scratch, count * sizeof *marks, error);
    if (!marks) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        marks[i] = (Mark){(uint64_t)combining_class(run[i].code) << 56 | i, run[i]};
    }
    qsort(marks, count, sizeof *marks, compare_marks);
    for (size_t i = 0; i < count; i++) {
        run[i] = marks[i].edit;
    }
    return true;
}

/* The character that the two make, or -1. utf8proc 2.8 would swallow U+11A7 after a syllable. */
static int32_t composite(int32_t first, int32_t second) {
    int32_t pair[] = {first, second};
    bool composes = second >= FIRST_MARK && second != 0x11A7 &&
                    utf8proc_normalize_utf32(pair, 2, UTF8PROC_STABLE | UTF8PROC_COMPOSE) == 1;
    return composes && takes_part(pair[0]) ? pair[0] : -1;
}

/* In place; returns the new count. */
static size_t compose(NppEdit *edits, size_t count) {
    NppEdit *starter = NULL;
    int last_class = -1; /* of the last mark kept since the starter */
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        NppEdit edit = edits[i];
        int class = combining_class(edit.code);
        int32_t both = starter && last_class < class ? composite(starter->code, edit.code) : -1;
        if (both >= 0) {
            *starter = (NppEdit){both, starter->uses + edit.uses};
            continue;
        }
        starter = class == 0 ? &edits[kept] : starter;
        last_class = class == 0 ? -1 : class;
        edits[kept++] = edit;
    }
    return kept;
}

bool npp_unicode_normalize(NppText text, int form, NppGrowable *edits, NppGrowable *scratch,
                           NppError *error) {
    edits->size = 0;
    if (!decompose(text, form, edits, error)) {
        return false;
    }
    NppEdit *list = edits->data;
    size_t count = edits->size / sizeof *list;
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(list[end].code) != 0) {
            end++;
        }
        if (end - start > 1 && !sort_marks(list + start, end - start, scratch, error)) {
            return false;
        }
    }
    if (form & NPP_UNICODE_COMPOSED) {
        edits->size = compose(list, count) * sizeof *list;
    }
    return true;
}
