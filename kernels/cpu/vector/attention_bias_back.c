/* The gradient of attention's bias, which only a model's own relative positions have, and only when
 * they are trained. It takes a query at a time, without tiles. */
#include "attention.h"
#include "random.h"

static float dot(Cursor a, Cursor b, int64_t size) {
    Vec sum = vec_zero();
    for (int64_t c = 0; c < size; c += LANES) {
        sum = vec_fma(vec_read(a, c, size), vec_read(b, c, size), sum);
    }
    return vec_sum(sum);
}

static void differentiate_query(const Attention *attention, NppSpan span, int32_t query,
                                int32_t head) {
    const NppLaunch *launch = attention->launch;
    const NppView *in = launch->in;
    const NppScoring *scoring = &attention->scoring;
    int64_t size = attention->size, token = span.first_query + query;
    int64_t index = token * attention->heads + head, width = 2L * scoring->distance + 1;
    float *sums = (float *)launch->out[0].data + index * width;
    memset(sums, 0, sizeof(float) * (size_t)width);

    Cursor d_o = element_of(&in[0], token, head * size), q = element_of(&in[1], token, head * size);
    float delta = dot(d_o, element_of(&in[4], token, head * size), size) -
                  (in[11].present ? ((const float *)in[11].data)[index] : 0);
    uint32_t threshold = npp_dropout_threshold(launch->attrs.dropout);
    uint32_t stream = in[7].present ? npp_dropout_stream((uint32_t)int_at(&in[7], token),
                                                         launch->attrs.salt, (uint32_t)head)
                                    : 0;
    int32_t place = npp_place(scoring, span, query);
    int64_t end = least(span.keys, query + npp_last_seen(scoring, span) + 1);
    for (int32_t key = (int32_t)most(0, query + npp_first_seen(scoring, span)); key < end; key++) {
        if (!npp_sees(scoring, span, place, key)) {
            continue;
        }
        int64_t row = span.first_key + key, col = head / attention->group * size;
        float unused = 0;
        float score = npp_score(scoring, dot(q, element_of(&in[2], row, col), size), head, place,
                                key, &unused);
        float slope = npp_dropout_keeps(stream, (uint32_t)key, threshold)
                          ? attention->dropout.gain * dot(d_o, element_of(&in[3], row, col), size)
                          : 0;
        sums[npp_bias_column(scoring, place, key)] +=
            expf(score - ((const float *)in[5].data)[index]) * (slope - delta);
    }
}

static void run_task(const void *argument, int64_t task, int64_t end, void *scratch) {
    (void)end, (void)scratch;
    const Attention *attention = argument;
    NppSpan span = attention->spans[task / attention->heads];
    for (int32_t query = 0; query < span.queries; query++) {
        differentiate_query(attention, span, query, (int32_t)(task % attention->heads));
    }
}

KERNEL(attention_bias_back) {
    Attention attention = attention_of(launch, &launch->in[1], &launch->in[6]);
    npp_team_run(cpu->team, run_task, &attention, attention.span_count * attention.heads, 1);
}
