/* Applies a charsmap as `tokenizers` does, which is not quite as SentencePiece does: a grapheme of
 * under 6 bytes is replaced whole by the shortest rule that starts it, and any other goes
 * character by character. A greedy one is applied as SentencePiece does. */
#include "tokenizer/charsmap.h"

#include "tokenizer/piece.h"

#include <openssl/evp.h>
#include <utf8proc.h>

enum { LONGEST_GRAPHEME = 5, HAS_LEAF = 1 << 8 };
static const uint32_t IS_LEAF = 1U << 31; /* the rest of such a unit is a replacement's offset */

static uint32_t offset_of(uint32_t unit) {
    return (unit >> 10) << ((unit & 1U << 9) >> 6);
}

/* The replacement, or NULL: that of the shortest rule, or with `longest` that of the longest, whose
 * size is stored there. Reading has checked every leaf, so only the steps need a bound. */
static const char *find_rule(const NppCharsmap *charsmap, NppText text, size_t *longest) {
    const char *rule = NULL;
    uint32_t node = offset_of(charsmap->units[0]);
    for (size_t i = 0; i < text.size && text.bytes[i] != 0; i++) {
        unsigned char byte = (unsigned char)text.bytes[i];
        node ^= byte;
        if (node >= charsmap->unit_count || (charsmap->units[node] & (IS_LEAF | 0xFF)) != byte) {
            break;
        }
        uint32_t unit = charsmap->units[node];
        node ^= offset_of(unit);
        bool is_whole = i + 1 == text.size || (text.bytes[i + 1] & 0xC0) != 0x80;
        if ((unit & HAS_LEAF) && is_whole) {
            rule = charsmap->replacements.bytes + (charsmap->units[node] & ~IS_LEAF);
            if (!longest) {
                break;
            }
            *longest = i + 1;
        }
    }
    return rule;
}

static bool has_sound_leaves(const NppCharsmap *charsmap) {
    for (size_t node = 0; node < charsmap->unit_count; node++) {
        uint32_t unit = charsmap->units[node];
        if ((unit & (IS_LEAF | HAS_LEAF)) != HAS_LEAF) {
            continue;
        }
        size_t leaf = node ^ offset_of(unit);
        size_t start = leaf < charsmap->unit_count ? charsmap->units[leaf] & ~IS_LEAF : SIZE_MAX;
        if (start >= charsmap->replacements.size ||
            (charsmap->replacements.bytes[start] & 0xC0) == 0x80) {
            return false;
        }
    }
    return true;
}

static bool decode_base64(NppText text, NppGrowable *bytes, NppError *error) {
    unsigned char *start = npp_growable_extend(bytes, text.size, error);
    if (!start) {
        return false;
    }
    int size = text.size < INT32_MAX
                   ? EVP_DecodeBlock(start, (const unsigned char *)text.bytes, (int)text.size)
                   : -1;
    for (size_t i = 1; i <= 2 && size > 0 && text.bytes[text.size - i] == '='; i++) {
        size--;
    }
    bytes->size = size < 0 ? 0 : (size_t)size;
    return size >= 0 || npp_fail(error, "the charsmap is not base64");
}

bool npp_charsmap_read(NppCharsmap *charsmap, NppText base64, NppError *error) {
    if (!decode_base64(base64, &charsmap->blob, error)) {
        return false;
    }
    NppText blob = npp_growable_text(&charsmap->blob);
    const uint32_t *words = charsmap->blob.data; /* little-endian, like every host we run on */
    size_t trie_size = blob.size >= sizeof *words ? words[0] : 0;
    if (trie_size == 0 || trie_size % sizeof *words != 0 ||
        sizeof *words + trie_size >= blob.size || blob.bytes[blob.size - 1] != 0) {
        return npp_fail(error, "the charsmap is cut short or damaged");
    }
    charsmap->units = words + 1;
    charsmap->unit_count = trie_size / sizeof *words;
    charsmap->replacements = npp_text_slice(blob, sizeof *words + trie_size, blob.size);
    if (!npp_text_check(charsmap->replacements, error) || !has_sound_leaves(charsmap)) {
        return npp_fail(error, "the charsmap is cut short or damaged");
    }
    for (int code = 0; code < 0x80; code++) {
        char byte = (char)code;
        charsmap->is_plain[code] = code != '\r' && !find_rule(charsmap, (NppText){&byte, 1}, NULL);
    }
    return true;
}

bool npp_charsmap_may_change(const NppCharsmap *charsmap, NppText text) {
    for (size_t i = 0; i < text.size; i++) {
        unsigned char byte = (unsigned char)text.bytes[i];
        if (byte >= 0x80 || !charsmap->is_plain[byte]) {
            return true;
        }
    }
    return false;
}

static size_t grapheme_end(NppText text, size_t position) {
    int32_t code = npp_text_next(text, &position);
    int32_t state = 0;
    for (size_t after = position; position < text.size; position = after) {
        int32_t next = npp_text_next(text, &after);
        if (code < 0x80 && next < 0x80 ? code != '\r' || next != '\n'
                                       : utf8proc_grapheme_break_stateful(code, next, &state)) {
            break;
        }
        code = next;
    }
    return position;
}

/* New characters pair off with old ones, and the last one written uses up those that remain. At the
 * very start there may be none; the reference then lets the offsets slip, and so does this. */
static bool replace(NppText old, NppText fresh, NppGrowable *edits, NppError *error) {
    int32_t unused = 0;
    for (size_t position = 0; position < old.size; unused++) {
        npp_text_next(old, &position);
    }
    for (size_t position = 0; position < fresh.size;) {
        NppEdit edit = {npp_text_next(fresh, &position), unused > 0};
        unused -= edit.uses;
        if (!npp_growable_append(edits, &edit, sizeof edit, error)) {
            return false;
        }
    }
    if (edits->size > 0) {
        ((NppEdit *)edits->data)[edits->size / sizeof(NppEdit) - 1].uses += unused;
    }
    return true;
}

bool npp_charsmap_apply(const NppCharsmap *charsmap, NppText text, size_t limit, NppGrowable *edits,
                        NppError *error) {
    edits->size = 0;
    for (size_t position = 0, end = 0; position < text.size;) {
        size_t start = position;
        const char *rule = NULL;
        if (charsmap->is_greedy) {
            rule = find_rule(charsmap, npp_text_slice(text, start, text.size), &end);
            end += rule ? start : 0;
        } else if (start == end) {
            end = grapheme_end(text, start);
            rule = end - start <= LONGEST_GRAPHEME
                       ? find_rule(charsmap, npp_text_slice(text, start, end), NULL)
                       : NULL;
        }
        if (rule) {
            position = end;
        } else {
            npp_text_next(text, &position);
            rule = find_rule(charsmap, npp_text_slice(text, start, position), NULL);
        }
        NppText old = npp_text_slice(text, start, position);
        if (!replace(old, rule ? npp_text_of(rule) : old, edits, error)) {
            return false;
        }
        if (edits->size / sizeof(NppEdit) > limit) {
            return npp_fail(error, "the charsmap makes the text far too long");
        }
    }
    return true;
}

void npp_charsmap_free(NppCharsmap *charsmap) {
    npp_growable_free(&charsmap->blob);
}
