/* WordPiece: the longest token first, again and again. A word with any part that has no token
 * becomes the unknown token as a whole. */
#include "base/list.h"
#include "tokenizer/description.h"
#include "tokenizer/model.h"

typedef struct {
    NppTokenModel base;
    NppTrie trie;
    uint32_t continuation; /* the trie's node after the prefix "##" */
    int32_t unknown_id;
    size_t longest_word; /* in characters */
} WordPiece;

static bool is_too_long(const WordPiece *model, NppText word) {
    size_t count = 0;
    for (size_t i = 0; word.size > model->longest_word && i < word.size; i++) {
        count += (word.bytes[i] & 0xC0) != 0x80;
    }
    return count > model->longest_word;
}

static bool encode(NppTokenModel *base, NppText word, NppGrowable *tokens, NppError *error) {
    const WordPiece *model = (WordPiece *)base;
    size_t before = tokens->size;
    bool is_known = !is_too_long(model, word);
    for (size_t start = 0, end = 0; is_known && start < word.size; start = end) {
        uint32_t node = start == 0 ? NPP_TRIE_ROOT : model->continuation;
        int32_t id = npp_trie_longest(&model->trie, node, word, &end);
        is_known = id >= 0;
        if (is_known && !npp_model_emit(tokens, id, start, end, error)) {
            return false;
        }
    }
    if (is_known) {
        return true;
    }
    tokens->size = before;
    return npp_model_emit(tokens, model->unknown_id, 0, word.size, error);
}

static void release(NppTokenModel *base) {
    npp_vocabulary_free(&base->vocabulary);
    npp_trie_free(&((WordPiece *)base)->trie);
    free(base);
}

NppTokenModel *npp_wordpiece_new(const json_t *description, NppError *error) {
    WordPiece *model = npp_zeroed(1, sizeof *model, error);
    if (!model) {
        return NULL;
    }
    model->base.encode = encode;
    model->base.release = release;
    model->longest_word = 100;
    model->continuation = NPP_TRIE_ROOT;
    NppGrowable prefix = {0};
    bool ok =
        npp_model_read_vocabulary(&model->base, description, &model->unknown_id, error) &&
        (model->unknown_id >= 0 || npp_fail(error, "WordPiece needs an 'unk_token'")) &&
        npp_description_count(description, "max_input_chars_per_word", INT64_MAX,
                              &model->longest_word, error) &&
        npp_description_string(description, "continuing_subword_prefix", "##", &prefix, error) &&
        npp_model_build_trie(&model->base, &model->trie, error);
    for (size_t i = 0; ok && i < prefix.size; i++) {
        model->continuation =
            npp_trie_child(&model->trie, model->continuation, ((char *)prefix.data)[i]);
    }
    npp_growable_free(&prefix);
    if (!ok) {
        release(&model->base);
        return NULL;
    }
    return &model->base;
}
