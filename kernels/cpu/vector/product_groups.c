/* Linear ops with a matrix for each group of rows: one product after another. */
#include "groups.h"
#include "launch.h"
#include "product.h"

/* Rows of the result that no product writes get the addend alone. */
static void pass_over(const Product *whole, int64_t first, int64_t end) {
    if (whole->addend.data == whole->result.data) {
        return;
    }
    int64_t count = (end - first) * whole->cols;
    Cursor to = matrix_at(&whole->result, first, 0);
    Cursor from = whole->addend.data ? matrix_at(&whole->addend, first, 0) : (Cursor){0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec_write(to, i, count, vec_read_or(ANY_DTYPE, from, i, count, 0));
    }
}

static Product result_rows(const Product *whole, int64_t first, int64_t count) {
    Product part = *whole;
    part.rows = count;
    part.result = npp_matrix_from(whole->result, first);
    part.addend = npp_matrix_from(whole->addend, first);
    return part;
}

/* The group's rows of the result, from its own `height` rows of each right factor. */
static void multiply_rows(const Product *whole, NppRows rows, int64_t group, int64_t height,
                          NppCpu *cpu) {
    Product part = result_rows(whole, rows.first, rows.end - rows.first);
    for (int i = 0; i < 2; i++) {
        part.terms[i].a = npp_matrix_from(whole->terms[i].a, rows.first);
        part.terms[i].b = npp_matrix_from(whole->terms[i].b, group * height);
    }
    if (part.dropout.keys) {
        part.dropout.keys += rows.first;
    }
    if (part.bias.data) {
        part.bias = cursor_at(part.bias.data, part.bias.dtype, group * height);
    }
    npp_product_run(&part, cpu);
}

/* The group's own `height` rows of the result, summed over its rows of both factors. */
static void sum_over_rows(const Product *whole, NppRows rows, int64_t group, int64_t height,
                          NppCpu *cpu) {
    if (rows.first == rows.end) {
        pass_over(whole, group * height, (group + 1) * height);
        return;
    }
    Product part = result_rows(whole, group * height, height);
    part.terms[0].a = npp_matrix_from(whole->terms[0].a, rows.first);
    part.terms[0].b = npp_matrix_from(whole->terms[0].b, rows.first);
    part.terms[0].depth = rows.end - rows.first;
    npp_product_run(&part, cpu);
}

void npp_product_run_groups(const Product *whole, const NppLaunch *launch, const int32_t *starts,
                            NppCpu *cpu) {
    bool sums_rows = launch->op == NPP_OP_LINEAR_DW;
    int64_t groups = launch->attrs.groups, tokens = launch->in[0].rows;
    int64_t height = (sums_rows ? launch->out[0].rows : launch->in[1].rows) / groups;
    starts += launch->attrs.offset;
    if (!sums_rows && tokens > 0) {
        NppRows all = npp_group_rows(starts, groups, tokens);
        pass_over(whole, 0, all.first);
        pass_over(whole, all.end, tokens);
    }
    for (int64_t group = 0; group < groups; group++) {
        NppRows rows = npp_group_rows(starts + group, 1, tokens);
        (sums_rows ? sum_over_rows : multiply_rows)(whole, rows, group, height, cpu);
    }
}
