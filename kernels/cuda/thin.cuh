/* Products in which one size is an adapter's rank and another is a layer's width. They compute in
 * 16 bits, and m is f32. */
#ifndef NPP_CUDA_THIN_CUH
#define NPP_CUDA_THIN_CUH

#include "steps.cuh"

namespace npp {

bool suits_thin_product(Factor adapter); /* as [rank, width] */

struct ThinProduct {
    enum Kind { NONE, SHRINK, EXPAND, CORRELATE } kind;
    Matrix y;
    bool transposed; /* y and the addend are, in a correlation; otherwise m is */
    float scale;
    Matrix x, u, m, bias, addend;
    Dropout dropout;
};

/* y [T, rank] = scale * drop(x) m + addend */
inline ThinProduct shrink(Matrix y, float scale, Matrix x, Dropout dropout, Factor m,
                          Matrix addend) {
    return {ThinProduct::SHRINK, y, m.transposed, scale, x, {}, m.matrix, {}, addend, dropout};
}

/* y [T, width] = drop(scale * u m) + bias + addend */
inline ThinProduct expand(Matrix y, float scale, Matrix u, Factor m, Dropout dropout, Matrix bias,
                          Matrix addend) {
    return {ThinProduct::EXPAND, y, m.transposed, scale, {}, u, m.matrix, bias, addend, dropout};
}

/* y [rank, width] = scale * u' drop(x) + addend */
inline ThinProduct correlate(Factor y, float scale, Matrix u, Matrix x, Dropout dropout,
                             Matrix addend) {
    return {ThinProduct::CORRELATE, y.matrix, y.transposed, scale, x, u, {}, {}, addend, dropout};
}

/* Whether `next` can share a launch with `count` products like `first`. Expansions can if each adds
 * to the result of the one before; the others must be independent, which the caller makes sure of.
 */
bool can_share_launch(const ThinProduct &first, int count, const ThinProduct &next);
/* Each gets the bits that it would get alone. */
void thin_products(Call &call, ThinProduct *products, int count);

inline void thin_product(Call &call, ThinProduct product) {
    thin_products(call, &product, 1);
}

/* linear.cu: the op as one such product, if that is all it is; otherwise the kind is NONE. */
ThinProduct as_thin_product(const NppLaunch &op);

} // namespace npp

#endif
