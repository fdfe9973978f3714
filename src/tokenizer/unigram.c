/* Unigram: of all the ways to cut a word into tokens, the one with the highest sum of scores. */
#include "base/list.h"
#include "tokenizer/description.h"
#include "tokenizer/model.h"

#include <math.h>

enum { NONE = -1, UNKNOWN_PENALTY = 10 /* below the lowest score */ };

/* The best way to reach a position of the word. */
typedef struct {
    double score;
    int32_t id;   /* of its last token; NONE for an unknown character */
    int32_t from; /* where that starts; NONE until the position is reached */
} Path;

typedef struct {
    NppTokenModel base;
    NppTrie trie;
    double *scores; /* by id */
    double unknown_score;
    int32_t unknown_id; /* or NONE */
    bool byte_fallback;
    int32_t byte_ids[256];
    NppGrowable paths; /* scratch */
} Unigram;

/* Of equal scores the first offer stands, which is the longest last token. */
static void offer(Path *path, double score, int32_t id, size_t from) {
    if (path->from == NONE || score > path->score) {
        *path = (Path){score, id, (int32_t)from};
    }
}

static void find_paths(const Unigram *model, NppText word, Path *paths) {
    for (size_t i = 0; i <= word.size; i++) {
        paths[i] = (Path){0, NONE, NONE};
    }
    for (size_t start = 0, next = 0; start < word.size; start = next) {
        npp_text_next(word, &next);
        double so_far = paths[start].score;
        bool is_known = false;
        uint32_t node = NPP_TRIE_ROOT;
        for (size_t end = start + 1; node && end <= word.size; end++) {
            node = npp_trie_child(&model->trie, node, word.bytes[end - 1]);
            int32_t id = npp_trie_value(&model->trie, node);
            if (id != NONE) {
                offer(&paths[end], so_far + model->scores[id], id, start);
                is_known |= end == next;
            }
        }
        if (!is_known) {
            offer(&paths[next], so_far + model->unknown_score, NONE, start);
        }
    }
}

static bool is_unknown(const Unigram *model, int32_t id) {
    return id == NONE || id == model->unknown_id;
}

/* Emits, last first, what stands for the run of unknown characters [start, end). */
static bool emit_unknown(const Unigram *model, NppText word, size_t start, size_t end,
                         NppGrowable *tokens, NppError *error) {
    NppText run = npp_text_slice(word, start, end);
    int32_t id = npp_vocabulary_find(&model->base.vocabulary, run);
    if (id == NONE && model->byte_fallback && npp_model_has_bytes(model->byte_ids, run)) {
        bool ok = true;
        for (size_t i = run.size; ok && i > 0; i--) {
            id = model->byte_ids[(unsigned char)run.bytes[i - 1]];
            ok = npp_model_emit(tokens, id, start, end, error);
        }
        return ok;
    }
    id = id == NONE ? model->unknown_id : id;
    if (id == NONE) {
        return npp_fail(error, "'%.*s' has no token, and the model has no 'unk_id'",
                        NPP_TEXT_SHOWN(run));
    }
    return npp_model_emit(tokens, id, start, end, error);
}

static bool encode(NppTokenModel *base, NppText word, NppGrowable *tokens, NppError *error) {
    Unigram *model = (Unigram *)base;
    model->paths.size = 0;
    Path *paths = npp_growable_extend(&model->paths, (word.size + 1) * sizeof *paths, error);
    if (!paths) {
        return false;
    }
    find_paths(model, word, paths);

    size_t first = tokens->size / sizeof(NppToken);
    for (size_t end = word.size, start = 0; end > 0; end = start) {
        start = (size_t)paths[end].from;
        bool unknown = is_unknown(model, paths[end].id);
        while (unknown && start > 0 && is_unknown(model, paths[start].id)) {
            start = (size_t)paths[start].from;
        }
        if (unknown ? !emit_unknown(model, word, start, end, tokens, error)
                    : !npp_model_emit(tokens, paths[end].id, start, end, error)) {
            return false;
        }
    }
    NppToken *list = tokens->data;
    for (size_t last = tokens->size / sizeof *list - 1; first < last; first++, last--) {
        NppToken token = list[first];
        list[first] = list[last];
        list[last] = token;
    }
    return true;
}

static void release(NppTokenModel *base) {
    Unigram *model = (Unigram *)base;
    npp_vocabulary_free(&base->vocabulary);
    npp_trie_free(&model->trie);
    npp_growable_free(&model->paths);
    free(model->scores);
    free(model);
}

/* The score as the reference reads it from its shortest decimal: it rounds the digits to a double
 * and then divides by a power of ten, which from 16 digits on can miss by a bit. That bit decides
 * between cuts of equal score, such as "00" "000" and "000" "00". */
static double as_the_reference_reads(double score) {
    long double size = fabs(score);
    if (size < 1e-5 || size >= 1e14) {
        return score;
    }
    long double scale = 1;
    while (size * scale < 1e14) {
        scale *= 10;
    }
    for (int digits = 15; digits < 17 && (double)(rintl(size * scale) / scale) != size; digits++) {
        scale *= 10;
    }
    return copysign((double)rintl(size * scale) / (double)scale, score);
}

static bool read_vocabulary(Unigram *model, const json_t *description, NppError *error) {
    const json_t *entries = json_object_get(description, "vocab");
    size_t count = json_array_size(entries);
    if (count == 0 || count > NPP_TOKEN_ID_LIMIT) {
        return npp_fail(error, "'vocab' must list from 1 to %d tokens", NPP_TOKEN_ID_LIMIT);
    }
    model->scores = npp_zeroed(count, sizeof *model->scores, error);
    if (!model->scores) {
        return false;
    }
    double lowest = INFINITY;
    for (size_t id = 0; id < count; id++) {
        const json_t *text = json_array_get(json_array_get(entries, id), 0);
        const json_t *score = json_array_get(json_array_get(entries, id), 1);
        if (!json_is_string(text) || !json_is_number(score)) {
            return npp_fail(error, "token %zu: expected a text and a score", id);
        }
        if (!npp_vocabulary_add(&model->base.vocabulary, npp_description_text(text), (int32_t)id,
                                error)) {
            return false;
        }
        model->scores[id] = as_the_reference_reads(json_number_value(score));
        lowest = fmin(lowest, model->scores[id]);
    }
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    size_t unknown_id = count;
    if (!npp_description_count(description, "unk_id", count - 1, &unknown_id, error)) {
        return false;
    }
    model->unknown_id = unknown_id < count ? (int32_t)unknown_id : NONE;
    npp_model_find_bytes(&model->base, model->byte_ids);
    return true;
}

NppTokenModel *npp_unigram_new(const json_t *description, NppError *error) {
    Unigram *model = npp_zeroed(1, sizeof *model, error);
    if (!model) {
        return NULL;
    }
    model->base.encode = encode;
    model->base.release = release;
    if (npp_description_flag(description, "byte_fallback", &model->byte_fallback, error) &&
        read_vocabulary(model, description, error) &&
        npp_model_build_trie(&model->base, &model->trie, error)) {
        return &model->base;
    }
    release(&model->base);
    return NULL;
}
