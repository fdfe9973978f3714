/* The three linear ops, each as a choice among the products of gemm.cu, thin.cu and quant.cu. */
#include "steps.cuh"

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
            expand(call, y, 1, u, {v, true}, {}, bias, addend);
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

        if (is_thin({w, false}))
            return shrink(call, y, scale, x, dropout, {w, true}, addend);
        if (dropout.active)
            x = staged(call, x, compute, dropout);
        if (suits_quantized_product(x, w))
            quantized_product(call, y, scale, x, w, addend);
        else
            product(call, y, scale, {x, false}, {w, true}, addend);
    }

    void input_gradient() const {
        Matrix dx = call.out(0), dy = call.in(0), w = call.in(1), addend = call.in(3);
        if (is_thin({w, false}))
            return expand(call, dx, scale, dy, {w, false}, dropout, {}, addend);
        if (dropout.active) {
            Matrix whole = call.temporary(NPP_F32, dx.rows, dx.cols);
            product(call, whole, scale, {dy, false}, {w, false}, {});
            return combine(call, dx, whole, dropout, {}, addend);
        }
        if (is_thin({w, true}))
            return shrink(call, dx, scale, dy, {}, {w, false}, addend);
        product(call, dx, scale, {dy, false}, {w, false}, addend);
    }

    void weight_gradient() const {
        Matrix dw = call.out(0), dy = call.in(0), x = call.in(1), addend = call.in(3);
        if (is_thin({dw, false}))
            return correlate(call, {dw, false}, scale, dy, x, dropout, addend);
        if (dropout.active)
            x = staged(call, x, compute, dropout);
        if (is_thin({dw, true}))
            return correlate(call, {dw, true}, scale, x, dy, {}, addend);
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
    (Linear{call, true}.*op)();
}

} // namespace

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
