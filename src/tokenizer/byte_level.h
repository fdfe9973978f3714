/* GPT-2's alphabet, which spells each of the 256 bytes as one printable character. */
#ifndef NPP_TOKENIZER_BYTE_LEVEL_H
#define NPP_TOKENIZER_BYTE_LEVEL_H

#include "tokenizer/piece.h"

enum { NPP_BYTE_LEVEL_SPACE = 0x120 };

/* Appends the spelling of the piece's bytes. */
bool npp_byte_level_spell(NppPiece piece, NppRewrite *output, NppError *error);

/* Appends the bytes that `token` spells, or the token itself if it strays from the alphabet. */
bool npp_byte_level_read(NppText token, NppGrowable *output, NppError *error);

#endif
