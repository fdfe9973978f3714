/* Rotary position embeddings. */
#include "launch.h"

static void rope_table_row(const NppLaunch *launch, int64_t row) {
    int64_t count = npp_view_count(&launch->in[1]);
    const float *frequencies = launch->in[1].data;
    float position = (float)int_at(&launch->in[0], row);
    float *table = (float *)launch->out[0].data + row * 2 * count;
    for (int64_t i = 0; i < count; i++) {
        float angle = position * frequencies[i];
        table[i] = cosf(angle) * launch->attrs.scale;
        table[count + i] = sinf(angle) * launch->attrs.scale;
    }
}

KERNEL(rope_table) {
    npp_each_row(launch, cpu, &launch->out[0], rope_table_row);
}

/* The columns of each head that do not turn. */
static void copy_rest(const NppLaunch *launch, int64_t row) {
    int64_t turned = launch->in[1].cols, cols = launch->in[0].cols;
    int64_t head_size = cols / launch->attrs.heads;
    Cursor x = row_of(&launch->in[0], row), y = row_of(&launch->out[0], row);
    for (int64_t end = head_size; turned < head_size && end <= cols; end += head_size) {
        for (int64_t c = end - head_size + turned; c < end; c += LANES) {
            vec_write(y, c, end, vec_read(x, c, end));
        }
    }
}

/* `known` is the type of x and y, as in vec_read_as. */
INLINE void rope_row_as(NppDtype known, const NppLaunch *launch, int64_t row) {
    const NppView *table = &launch->in[1];
    int64_t pairs = table->cols / 2, cols = launch->in[0].cols,
            head_size = cols / launch->attrs.heads;
    Cursor x = row_of(&launch->in[0], row), y = row_of(&launch->out[0], row);
    for (int64_t i = 0; i < pairs; i += LANES) {
        Vec cosine = vec_read(row_of(table, row), i, pairs);
        Vec sine = vec_read(element_of(table, row, pairs), i, pairs);
        sine = launch->attrs.inverse ? -sine : sine;
        for (int64_t first = 0; first < cols; first += head_size) {
            int64_t second = first + pairs, end = second + pairs;
            Vec a = vec_read_as(known, x, first + i, second),
                b = vec_read_as(known, x, second + i, end);
            vec_write_as(known, y, first + i, second, vec_fma(a, cosine, -(b * sine)));
            vec_write_as(known, y, second + i, end, vec_fma(b, cosine, a * sine));
        }
    }
    copy_rest(launch, row);
}

static void rope_row(const NppLaunch *launch, int64_t row) {
    NppDtype dtype = launch->in[0].dtype;
    bool is_usual = launch->in[1].cols % PAIRED_LANES == 0 && launch->out[0].dtype == dtype;
    if (is_usual && dtype == NPP_BF16) {
        rope_row_as(NPP_BF16, launch, row);
    } else if (is_usual && dtype == NPP_F32) {
        rope_row_as(NPP_F32, launch, row);
    } else {
        rope_row_as(ANY_DTYPE, launch, row);
    }
}

static void interleaved_row(const NppLaunch *launch, int64_t row) {
    int64_t turned = launch->in[1].cols, pairs = turned / 2, cols = launch->in[0].cols;
    const float *angles = (const float *)launch->in[1].data + row * turned;
    float direction = launch->attrs.inverse ? -1 : 1;
    Cursor x = row_of(&launch->in[0], row), y = row_of(&launch->out[0], row);
    for (int64_t c = 0; c < turned; c += LANES) {
        float cosines[LANES] = {0}, sines[LANES] = {0}, values[LANES], partners[LANES];
        for (int64_t i = 0; i < LANES && c + i < turned; i++) {
            cosines[i] = angles[(c + i) / 2];
            sines[i] = angles[pairs + (c + i) / 2] * (i % 2 ? direction : -direction);
        }
        for (int64_t first = 0; first < cols; first += cols / launch->attrs.heads) {
            Vec own = vec_read(x, first + c, first + turned);
            vec_store(values, own);
            for (int i = 0; i < LANES; i++) {
                partners[i] = values[i ^ 1];
            }
            vec_write(y, first + c, first + turned,
                      vec_fma(own, vec_load(cosines), vec_load(partners) * vec_load(sines)));
        }
    }
    copy_rest(launch, row);
}

KERNEL(rope) {
    npp_each_row(launch, cpu, &launch->in[0],
                 launch->attrs.interleaved ? interleaved_row : rope_row);
}
