/* Reduces a description's post-processors to two templates. */
#include "tokenizer/post_processor.h"

#include "tokenizer/byte_level.h"
#include "tokenizer/description.h"
#include "tokenizer/unicode.h"

enum { LONGEST_TEMPLATE = 1024 };

static bool add_token(NppGrowable *template, NppToken token, NppError *error) {
    if (template->size == LONGEST_TEMPLATE * sizeof token) {
        return npp_fail(error, "a template has more than %d tokens", LONGEST_TEMPLATE);
    }
    return npp_growable_append(template, &token, sizeof token, error);
}

static bool read_special(const json_t *description, const char *name, NppToken token,
                         NppGrowable *template, NppError *error) {
    const json_t *entry = json_object_get(json_object_get(description, "special_tokens"), name);
    const json_t *ids = json_object_get(entry, "ids");
    if (!json_is_array(ids)) {
        return npp_fail(error, "the template's 'special_tokens' has no ids for '%.100s'", name);
    }
    for (size_t i = 0; i < json_array_size(ids); i++) {
        if (!npp_description_id(json_array_get(ids, i), &token.id, error) ||
            !add_token(template, token, error)) {
            return false;
        }
    }
    return true;
}

/* A template for pairs that lacks a text is left empty, and is an error only if it is used. */
static bool read_template(const json_t *description, bool is_pair, NppGrowable *template,
                          NppError *error) {
    const json_t *items = json_object_get(description, is_pair ? "pair" : "single");
    size_t uses[3] = {0}; /* by part */
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *text = json_object_get(json_array_get(items, i), "Sequence");
        const json_t *item =
            text ? text : json_object_get(json_array_get(items, i), "SpecialToken");
        const char *name = npp_description_text(json_object_get(item, "id")).bytes;
        size_t type_id = 0;
        if (!npp_description_count(item, "type_id", UINT16_MAX, &type_id, error)) {
            return false;
        }
        NppToken token = {.type_id = (uint16_t)type_id};
        token.part = text ? 1 + (strcmp(name, "B") == 0) : 0;
        uses[token.part]++;
        if (text ? !add_token(template, token, error)
                 : !read_special(description, name, token, template, error)) {
            return false;
        }
    }
    if (uses[1] == 1 && uses[2] == is_pair) {
        return true;
    }
    template->size = 0;
    return is_pair || npp_fail(error, "the template 'single' must hold the text exactly once");
}

/* BERT: CLS a SEP b SEP, where b and its SEP have type 1. RoBERTa: CLS a SEP SEP b SEP. */
static bool read_cls_and_sep(NppPostProcessor *processor, const json_t *description, bool is_bert,
                             NppError *error) {
    NppToken cls = {0};
    NppToken sep = {0};
    if (!npp_description_id(json_array_get(json_object_get(description, "cls"), 1), &cls.id,
                            error) ||
        !npp_description_id(json_array_get(json_object_get(description, "sep"), 1), &sep.id,
                            error)) {
        return npp_fail(error, "'cls' and 'sep' must each be a token and its id");
    }
    NppToken first[] = {cls, {.part = 1}, sep};
    NppToken second[] = {{.part = 2, .type_id = is_bert}, {.id = sep.id, .type_id = is_bert}};
    NppGrowable *pair = &processor->templates[1];
    return npp_growable_append(&processor->templates[0], first, sizeof first, error) &&
           npp_growable_append(pair, first, sizeof first, error) &&
           (is_bert || add_token(pair, sep, error)) &&
           npp_growable_append(pair, second, sizeof second, error);
}

static bool read_trimming(NppPostProcessor *processor, const json_t *description, NppError *error) {
    bool trims = true;
    bool keeps = true;
    if (!npp_description_flag(description, "trim_offsets", &trims, error) ||
        !npp_description_flag(description, "add_prefix_space", &keeps, error)) {
        return false;
    }
    if (trims && processor->trims_offsets) {
        return npp_fail(error, "a second step with 'trim_offsets' is not supported");
    }
    if (trims) {
        processor->trims_offsets = true;
        processor->keeps_prefix_space = keeps;
    }
    return true;
}

static bool read_step(void *stage, const char *type, const json_t *description, NppError *error) {
    NppPostProcessor *processor = stage;
    if (strcmp(type, "ByteLevel") == 0) {
        return read_trimming(processor, description, error);
    }
    bool is_template = strcmp(type, "TemplateProcessing") == 0;
    bool is_bert = strcmp(type, "BertProcessing") == 0;
    if (!is_template && !is_bert && strcmp(type, "RobertaProcessing") != 0) {
        return npp_fail(error, "'%.100s' is not supported", type);
    }
    if (processor->templates[0].size > 0) {
        return npp_fail(error, "a second step that adds tokens is not supported");
    }
    if (is_template) {
        return read_template(description, false, &processor->templates[0], error) &&
               read_template(description, true, &processor->templates[1], error);
    }
    return read_cls_and_sep(processor, description, is_bert, error) &&
           (is_bert || read_trimming(processor, description, error));
}

bool npp_post_processor_read(NppPostProcessor *processor, const json_t *description,
                             NppError *error) {
    static const NppToken bare[] = {{.part = 1}, {.part = 2, .type_id = 1}};
    NppGrowable *templates = processor->templates;
    return npp_description_steps(description, "processors", read_step, processor, error) &&
           (templates[0].size > 0 ||
            (add_token(&templates[0], bare[0], error) &&
             npp_growable_append(&templates[1], bare, sizeof bare, error)));
}

static bool is_blank(int32_t code) {
    return code == NPP_BYTE_LEVEL_SPACE || npp_unicode_is_space(code);
}

void npp_post_processor_trim(const NppPostProcessor *processor, NppText text, NppText spelling,
                             bool is_first, NppSpan *span) {
    size_t leading = 0;
    for (size_t i = 0; i < spelling.size && is_blank(npp_text_next(spelling, &i));) {
        leading++;
    }
    size_t trailing = 0;
    for (size_t i = spelling.size; i > 0 && is_blank(npp_text_previous(spelling, &i));) {
        trailing++;
    }
    size_t start = span->start;
    size_t end = span->end;
    if (leading == 1 && processor->keeps_prefix_space && (is_first || start == 0)) {
        leading = 0;
    }
    for (; leading > 0 && start < end; leading--) {
        npp_text_next(text, &start);
    }
    for (; trailing > 0 && end > 0; trailing--) {
        npp_text_previous(text, &end);
    }
    if (trailing > 0) { /* the reference leaves the end alone if the text is too short */
        end = span->end;
    }
    *span = (NppSpan){(uint32_t)start, (uint32_t)(end > start ? end : start)};
}

void npp_post_processor_free(NppPostProcessor *processor) {
    npp_growable_free(&processor->templates[0]);
    npp_growable_free(&processor->templates[1]);
}
