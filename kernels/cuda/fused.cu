/* Which ops can share a kernel. They get the bits that they would get apart, so it does not matter
 * that the answer depends on where their buffers happen to lie. */
#include "thin.cuh"
#include "turn.cuh"

namespace npp {
namespace {

bool overlap(const void *a, size_t a_bytes, const NppView &b) {
    size_t b_bytes = b.present ? npp_matrix_bytes(b.dtype, b.rows, b.cols) : 0;
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b.data + b_bytes &&
           (uintptr_t)b.data < (uintptr_t)a + a_bytes;
}

bool overlap(const NppView &a, const NppView &b) {
    return a.present && overlap(a.data, npp_matrix_bytes(a.dtype, a.rows, a.cols), b);
}

template <typename Views> bool overlap_any(const NppView &view, const Views &others) {
    for (const NppView &other : others)
        if (overlap(view, other))
            return true;
    return false;
}

/* Whatever their shapes. */
bool are_same(const NppView &a, const NppView &b) {
    return a.present && b.present && a.data == b.data && a.dtype == b.dtype &&
           npp_view_count(&a) == npp_view_count(&b);
}

/* Whether a launch of one result, which needs no workspace, may run before or beside `earlier`. */
bool is_independent(const NppLaunch &later, const NppLaunch &earlier) {
    for (const NppView &result : earlier.out)
        if (overlap_any(result, later.in) || overlap(result, later.out[0]))
            return false;
    return !overlap_any(later.out[0], earlier.in) &&
           !overlap(earlier.workspace, earlier.workspace_bytes, later.out[0]);
}

bool turns_rows(const NppLaunch &rope, const NppView &heads) {
    return rope.op == NPP_OP_ROPE && !rope.attrs.interleaved && rope.in[1].cols % 16 == 0 &&
           heads.cols % 8 == 0 && rope.in[0].cols == heads.cols * rope.attrs.heads &&
           rope.in[0].dtype == rope.out[0].dtype;
}

bool is_pair(const NppLaunch &first, bool is_passing, const NppLaunch &second) {
    const NppView &between = first.out[0], &result = second.out[0];
    if (!are_same(between, second.in[0]))
        return false;
    if (first.op == NPP_OP_NORM)
        return turns_rows(second, between) && are_same(between, result) && !first.in[2].present;
    if (second.op == NPP_OP_NORM_BACK)
        return is_passing && turns_rows(first, result) && !overlap_any(result, first.in) &&
               !overlap(between, second.in[1]) && !overlap(between, second.in[3]);
    if (first.op != NPP_OP_NORM_BACK || second.op != NPP_OP_CAST)
        return false;
    /* A thread has read its values of dy before it writes them. */
    const NppView others[] = {first.in[1], first.in[2], first.in[3], between};
    return between.dtype == NPP_F32 && result.rows == between.rows && result.cols == between.cols &&
           !overlap_any(result, others) &&
           (are_same(result, first.in[0]) || !overlap(result, first.in[0]));
}

/* Conversions would each need their own launch and workspace. */
ThinProduct shareable(const NppLaunch &op) {
    ThinProduct product = as_thin_product(op);
    auto is_ready = [&](const Matrix &x) { return !x.present || x.dtype == op.attrs.compute; };
    return is_ready(product.x) && is_ready(product.u) ? product : ThinProduct{};
}

/* Whether launch `index` can move up to the group. */
bool can_join(const NppLaunch *const *launches, int index, uint32_t group, bool is_chain) {
    const NppLaunch &launch = *launches[index];
    for (int i = 0; i < index; i++) {
        bool is_linked = is_chain && (group >> i & 1);
        if (launches[i] && !(is_linked ? !overlap(launch.in[0], launch.out[0])
                                       : is_independent(launch, *launches[i])))
            return false;
    }
    return true;
}

} // namespace
} // namespace npp

uint32_t npp_cuda_find_fused(const NppLaunch *const *launches, int count, bool is_passing) {
    using namespace npp;
    const NppLaunch &leader = *launches[0];
    if (count > 1 && launches[1] && is_pair(leader, is_passing, *launches[1]))
        return 3;
    ThinProduct first = shareable(leader);
    uint32_t group = 1;
    for (int i = 1, size = 1; first.kind != ThinProduct::NONE && i < count; i++) {
        if (launches[i] && launches[i]->attrs.compute == leader.attrs.compute &&
            can_share_launch(first, size, shareable(*launches[i])) &&
            can_join(launches, i, group, first.kind == ThinProduct::EXPAND))
            group |= 1U << i, size++;
    }
    return group;
}

bool npp_cuda_launch_fused(NppCudaContext *context, const NppLaunch *const *launches, int count,
                           NppError *error) {
    using namespace npp;
    NppOp op = launches[0]->op;
    if (!can_compute(*context, *launches[0], error))
        return false;
    Call call{*context, *launches[0], error};
    if (op == NPP_OP_NORM) {
        norm_then_rope(call, *launches[1]);
    } else if (op == NPP_OP_ROPE) {
        rope_then_norm_back(call, *launches[1]);
    } else if (op == NPP_OP_NORM_BACK) {
        norm_back_then_cast(call, *launches[1]);
    } else {
        ThinProduct products[NPP_CUDA_MOST_FUSED];
        for (int i = 0; i < count; i++)
            products[i] = as_thin_product(*launches[i]);
        thin_products(call, products, count);
    }
    return !call.failed;
}
