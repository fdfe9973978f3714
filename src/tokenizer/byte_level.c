/* Bytes that are visible in Latin-1 stand for themselves. The other 68 (0x00-0x20, 0x7F-0xA0 and
 * the soft hyphen 0xAD) take the codes from U+0100 on, in order. */
#include "tokenizer/byte_level.h"

static int code_of_byte(int byte) {
    if (byte <= 0x20) {
        return 0x100 + byte;
    }
    if (byte >= 0x7F && byte <= 0xA0) {
        return 0x121 + (byte - 0x7F);
    }
    return byte == 0xAD ? 0x143 : byte;
}

/* -1 for a code outside the alphabet. */
static int byte_of_code(int32_t code) {
    if (code < 0x100) {
        return code >= 0 && code_of_byte(code) == code ? code : -1;
    }
    if (code <= 0x120) {
        return code - 0x100;
    }
    if (code <= 0x142) {
        return 0x7F + (code - 0x121);
    }
    return code == 0x143 ? 0xAD : -1;
}

bool npp_byte_level_spell(NppPiece piece, NppRewrite *output, NppError *error) {
    NppText text = piece.text;
    unsigned char *end = npp_growable_extend(&output->bytes, 2 * text.size, error);
    if (!end) {
        return false;
    }
    for (size_t i = 0; i < text.size; i++) {
        int code = code_of_byte((unsigned char)text.bytes[i]);
        if (code < 0x80) {
            *end++ = (unsigned char)code;
        } else {
            *end++ = (unsigned char)(0xC0 | code >> 6);
            *end++ = (unsigned char)(0x80 | (code & 0x3F));
        }
        if (piece.origins &&
            !npp_rewrite_trace(output, piece.origins[i], 1 + (code >= 0x80), error)) {
            return false;
        }
    }
    output->bytes.size = (size_t)(end - (unsigned char *)output->bytes.data);
    return true;
}

bool npp_byte_level_read(NppText token, NppGrowable *output, NppError *error) {
    size_t start = output->size;
    unsigned char *end = npp_growable_extend(output, token.size, error);
    if (!end) {
        return false;
    }
    for (size_t position = 0; position < token.size;) {
        int byte = byte_of_code(npp_text_next(token, &position));
        if (byte < 0) {
            output->size = start;
            return npp_growable_append(output, token.bytes, token.size, error);
        }
        *end++ = (unsigned char)byte;
    }
    output->size = (size_t)(end - (unsigned char *)output->data);
    return true;
}
