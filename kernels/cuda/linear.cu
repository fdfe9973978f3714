/* The three linear ops, each as a choice among the products of gemm.cu, thin.cu and quant.cu. */
#include "thin.cuh"

namespace npp {
namespace {

struct Linear {
    Call &call;
    bool allows_thin;
    float scale = call.op.attrs.scale;
    NppDtype compute = call.op.attrs.compute;
    Dropout dropout = Dropout::of(call.op.attrs, call.op.in[2]);

    /* Whether a factor, as [rank, width], is an adapter's matrix or its gradient. */
    bool is_thin(Factor factor) const {
        return allows_thin && compute != NPP_F32 && suits_thin_product(factor);
    }

    /* The small terms are written to y first, so that the large product adds them as it stores. */
    void forward() const {
        Matrix y = call.out(0), x = call.in(0), w = call.in(1);
        Matrix u = call.in(3), v = call.in(4), bias = call.in(5), addend = call.in(6);
        if (u.present && is_thin({v, true})) {
            thin_product(call, expand(y, 1, u, {v, true}, {}, bias, addend));
            addend = y;
        } else {
            if (bias.present) {
                combine(call, y, {}, {}, bias, addend);
                addend = y;
            }
            if (u.present) {
                product(call, y, 1, {u, false}, {v, true}, addend);
                addend = y;
            }
        }

        if (call.op.attrs.threshold > 0)
            return int8_product(call, y, scale, x, w, addend);
        if (is_thin({w, false}))
            return thin_product(call, shrink(y, scale, x, dropout, {w, true}, addend));
        if (dropout.active)
            x = staged(call, x, compute, dropout);
        if (suits_quantized_product(x, w))
            quantized_product(call, y, scale, x, w, addend);
        else
            product(call, y, scale, {x, false}, {w, true}, addend);
    }

    void input_gradient() const {
        Matrix dx = call.out(0), dy = call.in(0), w = call.in(1), addend = call.in(3);
        if (dropout.active) {
            Matrix whole = call.temporary(NPP_F32, dx.rows, dx.cols);
            product(call, whole, scale, {dy, false}, {w, false}, {});
            return combine(call, dx, whole, dropout, {}, addend);
        }
        product(call, dx, scale, {dy, false}, {w, false}, addend);
    }

    void weight_gradient() const {
        Matrix dw = call.out(0), dy = call.in(0), x = call.in(1), addend = call.in(3);
        if (dropout.active)
            x = staged(call, x, compute, dropout);
        if (is_thin({dw, true}))
            return thin_product(call, correlate({dw, true}, scale, x, dy, {}, addend));
        product(call, dw, scale, {dy, true}, {x, false}, addend);
    }
};

/* In a script's own product, a size of w may be a count of tokens, and a smaller launch than the
 * planned one may then not be thin. So a plan also has room for the general way, which never needs
 * less. Dropout comes only with a layer's weights, whose shape is fixed. */
void run(Call &call, void (Linear::*op)() const) {
    if (!call.running() && !call.op.in[2].present) {
        Scope scope{call};
        (Linear{call, false}.*op)();
    }
    ThinProduct whole = as_thin_product(call.op);
    if (whole.kind != ThinProduct::NONE)
        return thin_product(call, whole);
    (Linear{call, true}.*op)();
}

} // namespace

ThinProduct as_thin_product(const NppLaunch &op) {
    auto in = [&](int index) { return Matrix::of(op.in[index]); };
    if (op.op != NPP_OP_LINEAR && op.op != NPP_OP_LINEAR_DX && op.op != NPP_OP_LINEAR_DW)
        return {};
    Matrix y = Matrix::of(op.out[0]), m = op.op == NPP_OP_LINEAR_DW ? y : in(1);
    Dropout dropout = Dropout::of(op.attrs, op.in[2]);
    float scale = op.attrs.scale;
    bool is_flat = suits_thin_product({m, false});
    bool is_tall = !dropout.active && suits_thin_product({m, true});
    if (op.attrs.compute == NPP_F32 || in(op.op == NPP_OP_LINEAR ? 7 : 4).present)
        return {};
    if (op.op == NPP_OP_LINEAR)
        return is_flat && !in(3).present && !in(5).present
                   ? shrink(y, scale, in(0), dropout, {m, true}, in(6))
                   : ThinProduct{};
    if (op.op == NPP_OP_LINEAR_DX)
        return is_flat   ? expand(y, scale, in(0), {m, false}, dropout, {}, in(3))
               : is_tall ? shrink(y, scale, in(0), {}, {m, false}, in(3))
                         : ThinProduct{};
    return is_flat   ? correlate({y, false}, scale, in(0), in(1), dropout, in(3))
           : is_tall ? correlate({y, true}, scale, in(1), in(0), {}, in(3))
                     : ThinProduct{};
}

void op_linear(Call &call) {
    if (call.op.in[7].present)
        return grouped_linear(call);
    run(call, &Linear::forward);
}

void op_linear_dx(Call &call) {
    if (call.op.in[4].present)
        return grouped_linear_dx(call);
    run(call, &Linear::input_gradient);
}

void op_linear_dw(Call &call) {
    if (call.op.in[4].present)
        return grouped_linear_dw(call);
    run(call, &Linear::weight_gradient);
}

} // namespace npp
