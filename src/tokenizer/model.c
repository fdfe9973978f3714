/* Chooses the kind of model, and holds what the kinds share. */
#include "tokenizer/model.h"

#include "tokenizer/description.h"

NppTokenModel *npp_model_new(const json_t *description, NppError *error) {
    const char *type = json_string_value(json_object_get(description, "type"));
    if (!type) { /* early files name none, those of GPT-2, T5 and BERT among them */
        type = json_object_get(description, "merges")                     ? "BPE"
               : json_is_array(json_object_get(description, "vocab"))     ? "Unigram"
               : json_object_get(description, "max_input_chars_per_word") ? "WordPiece"
                                                                          : NULL;
    }
    if (!type) {
        npp_error_set(error, "it has no 'type'");
    } else if (strcmp(type, "BPE") == 0) {
        return npp_bpe_new(description, error);
    } else if (strcmp(type, "Unigram") == 0) {
        return npp_unigram_new(description, error);
    } else if (strcmp(type, "WordPiece") == 0) {
        return npp_wordpiece_new(description, error);
    } else {
        npp_error_set(error, "'%.100s' is not supported", type);
    }
    return NULL;
}

bool npp_model_read_vocabulary(NppTokenModel *model, const json_t *description, int32_t *unknown_id,
                               NppError *error) {
    json_t *tokens = json_object_get(description, "vocab");
    if (!json_is_object(tokens)) {
        return npp_fail(error, "'vocab' must map tokens to ids");
    }
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach(tokens, key, value) {
        NppText text = npp_text_of(key);
        int32_t id = 0;
        if (!npp_description_id(value, &id, error) ||
            !npp_vocabulary_add(&model->vocabulary, text, id, error)) {
            return npp_fail(error, "token '%.*s': %s", NPP_TEXT_SHOWN(text), error->message);
        }
    }
    const json_t *unknown = npp_description_field(description, "unk_token");
    NppText name = npp_description_text(unknown);
    *unknown_id = unknown ? npp_vocabulary_find(&model->vocabulary, name) : -1;
    return !unknown || *unknown_id >= 0 ||
           npp_fail(error, "unk_token '%.*s' is not in the vocabulary", NPP_TEXT_SHOWN(name));
}

bool npp_model_build_trie(const NppTokenModel *model, NppTrie *trie, NppError *error) {
    NppGrowable keys = {0};
    bool ok = true;
    for (int32_t id = 0; ok && (size_t)id < npp_vocabulary_id_bound(&model->vocabulary); id++) {
        NppTrieKey key = {npp_vocabulary_text(&model->vocabulary, id), id};
        if (key.text.size > NPP_TOKEN_BYTE_LIMIT) {
            ok = npp_fail(error, "token %d is longer than %d bytes", id, NPP_TOKEN_BYTE_LIMIT);
        } else if (key.text.bytes) {
            ok = npp_growable_append(&keys, &key, sizeof key, error);
        }
    }
    ok = ok && npp_trie_build(trie, &keys, error);
    npp_growable_free(&keys);
    return ok;
}

void npp_model_find_bytes(const NppTokenModel *model, int32_t byte_ids[256]) {
    for (unsigned byte = 0; byte < 256; byte++) {
        char name[8];
        (void)snprintf(name, sizeof name, "<0x%02X>", byte);
        byte_ids[byte] = npp_vocabulary_find(&model->vocabulary, npp_text_of(name));
    }
}

bool npp_model_has_bytes(const int32_t byte_ids[256], NppText text) {
    for (size_t i = 0; i < text.size; i++) {
        if (byte_ids[(unsigned char)text.bytes[i]] < 0) {
            return false;
        }
    }
    return true;
}
