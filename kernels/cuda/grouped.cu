/* Linear ops with a matrix for each group of rows. Only the device knows the groups' sizes, so
 * cuBLASLt cannot serve: a launch has blocks for the worst case, and each looks for its own tile.
 * Factors are converted, dequantized and dropped out on their way to shared memory. */
#include "groups.h"
#include "loops.cuh"
#include "packed.cuh"
#include "steps.cuh"

namespace npp {
namespace {

/* The part of a matrix that a tile holds. What lies past `end` or past the columns is zero. */
struct Window {
    int64_t row, end, col;
};

/* A factor, of any type. */
struct Source {
    Matrix matrix;
    Packed packed;
    Dropout dropout;

    static Source of(Matrix matrix, Dropout dropout = {}) {
        return {matrix, npp_dtype_is_quantized(matrix.dtype) ? Packed::of(matrix) : Packed{},
                dropout};
    }

    template <bool INT8> NPP_DEVICE Values<8> widened(int64_t row, int64_t col) const {
        auto octet = Octet<INT8>::fetch(packed, (uint64_t)(row * matrix.cols + col) / 8, row);
        Values<8> values;
#pragma unroll
        for (int i = 0; i < 8; i++)
            values.at[i] = octet.scaled(octet.level(i));
        return values;
    }

    /* Eight values of a row whose length is a multiple of that. */
    NPP_DEVICE Values<8> octet(int64_t row, int64_t col) const {
        Values<8> values = !npp_dtype_is_quantized(matrix.dtype) ? read<8>(matrix, row, col)
                           : matrix.dtype == NPP_INT8            ? widened<true>(row, col)
                                                                 : widened<false>(row, col);
        if (dropout.active)
            dropout.apply(values, row, col);
        return values;
    }

    NPP_DEVICE float value(int64_t row, int64_t col) const {
        if (npp_dtype_is_quantized(matrix.dtype))
            return packed.value(row, col);
        Values<1> values = read<1>(matrix, row, col);
        if (dropout.active)
            dropout.apply(values, row, col);
        return values.at[0];
    }
};

/* HEIGHT rows of WIDTH values in shared memory. Rows are 16 bytes further apart than they are long,
 * which spares ldmatrix any bank conflict. */
template <NppDtype TYPE, int HEIGHT, int WIDTH> struct Tile {
    static constexpr int VALUE_BYTES = TYPE == NPP_F32 ? 4 : 2, PITCH = WIDTH + 16 / VALUE_BYTES;
    static constexpr int BYTES = HEIGHT * PITCH * VALUE_BYTES;
    char *data;

    NPP_DEVICE const char *at(int row, int col) const {
        return data + (row * PITCH + col) * VALUE_BYTES;
    }

    template <int W, int THREADS> NPP_DEVICE void fill(const Source &source, Window window) const {
#pragma unroll 2
        for (int i = (int)threadIdx.x * W; i < HEIGHT * WIDTH; i += THREADS * W) {
            int64_t row = window.row + i / WIDTH, col = window.col + i % WIDTH;
            Values<W> values = {};
            if (row < window.end && col < source.matrix.cols) {
                if constexpr (W == 8)
                    values = source.octet(row, col);
                else
                    values = {source.value(row, col)};
            }
            write_as<TYPE>(data, i / WIDTH * PITCH + i % WIDTH, values);
        }
    }

    template <int THREADS> NPP_DEVICE void load(const Source &source, Window window) const {
        if (source.matrix.cols % 8 == 0)
            fill<8, THREADS>(source, window);
        else
            fill<1, THREADS>(source, window);
    }
};

enum Way { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };

/* y = drop(scale * a b) + bias + addend, with a and b as the way has them. */
struct Operands {
    Matrix y, bias, addend;
    Source a, b;
    Dropout dropout;
    float scale;
    const int32_t *starts; /* from the first group's on */
    int groups;
    int64_t height; /* of each group's matrix */
};

/* A block makes ROWS x COLS of the result, and each of its warps 32 of those rows. */
template <NppDtype TYPE, Way WAY> struct Grouped : Kernel {
    static constexpr int THREADS = 128, ROWS = 128, COLS = 64, DEPTH = 32;
    /* Whether a factor's rows, rather than its columns, are summed over. */
    static constexpr bool A_DOWN = WAY == WEIGHT_GRADIENT, B_DOWN = WAY != FORWARD;
    using Left = Tile<TYPE, A_DOWN ? DEPTH : ROWS, A_DOWN ? ROWS : DEPTH>;
    using Right = Tile<TYPE, B_DOWN ? DEPTH : COLS, B_DOWN ? COLS : DEPTH>;
    using Sums = float[2][COLS / 8][4]; /* as mma holds them */
    static constexpr size_t TABLE_BYTES = 128;
    static_assert(Octet<false>::SHARED_BYTES <= TABLE_BYTES);

    Operands op;

    static NPP_SHARED_CODE constexpr bool runs_on(int architecture) {
        return TYPE != NPP_BF16 || architecture >= 80;
    }

    static NPP_DEVICE int own_row(int half, int i) {
        return (int)threadIdx.x / 32 * 32 + 16 * half + (int)threadIdx.x % 32 / 4 + i / 2 * 8;
    }

    static NPP_DEVICE int own_col(int block, int i) {
        return 8 * block + (int)threadIdx.x % 4 * 2 + i % 2;
    }

    static NPP_DEVICE void multiply_plainly(Sums &sums, Left a, Right b) {
#pragma unroll 1
        for (int k = 0; k < DEPTH; k++) {
            float left[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = own_row(i / 2, i % 2 * 2);
                left[i] = *(const float *)(A_DOWN ? a.at(k, row) : a.at(row, k));
            }
#pragma unroll
            for (int n = 0; n < COLS / 4; n++) {
                int col = own_col(n / 2, n);
                float right = *(const float *)(B_DOWN ? b.at(k, col) : b.at(col, k));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[i / 2][n / 2][i % 2 * 2 + n % 2] += left[i] * right;
            }
        }
    }

    static NPP_DEVICE void multiply_by_mma(Sums &sums, Left a, Right b) {
        /* Which of ldmatrix's four matrices this lane points into, and at which row. */
        int lane = (int)threadIdx.x % 32, line = lane % 8, odd = lane & 8, late = lane / 16 * 8;
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) {
            uint32_t left[2][4], right[4];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int row = (int)threadIdx.x / 32 * 32 + 16 * half + odd;
                load_matrices<A_DOWN>(left[half], A_DOWN ? a.at(k + late + line, row)
                                                         : a.at(row + line, k + late));
            }
#pragma unroll
            for (int block = 0; block < COLS / 8; block += 2) {
                int col = 8 * block + late;
                load_matrices<B_DOWN>(right, B_DOWN ? b.at(k + odd + line, col)
                                                    : b.at(col + line, k + odd));
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    mma<TYPE>(sums[half][block], left[half], right[0], right[1]);
                    mma<TYPE>(sums[half][block + 1], left[half], right[2], right[3]);
                }
            }
        }
    }

    /* Finds this block's group, and the first of its rows of the result, counted within the group.
     * Returns false if there is none left for it. */
    NPP_DEVICE bool find(int &group, int64_t &top) const {
        int64_t tile = blockIdx.x;
        if constexpr (WAY == WEIGHT_GRADIENT) {
            int64_t tiles = pieces(op.height, ROWS);
            group = (int)(tile / tiles), tile %= tiles;
        } else {
#pragma unroll 1
            for (group = 0; group < op.groups; group++) {
                NppRows rows = npp_group_rows(op.starts + group, 1, op.a.matrix.rows);
                int64_t tiles = pieces(rows.end - rows.first, ROWS);
                if (tile < tiles)
                    break;
                tile -= tiles;
            }
        }
        top = tile * ROWS;
        return group < op.groups;
    }

    /* Through shared memory, so that neighbouring threads write neighbouring values. */
    NPP_DEVICE void store(const Sums &sums, Window result, int64_t first_bias) const {
        float *staged = (float *)(shared_memory() + TABLE_BYTES);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            __syncthreads();
#pragma unroll
            for (int i = 0; i < COLS / 2; i++) {
                int row = own_row(0, i % 4) - (int)threadIdx.x / 32 * 16;
                staged[row * (COLS + 1) + own_col(i / 4, i)] = sums[half][i / 4][i % 4];
            }
            __syncthreads();
#pragma unroll 1
            for (int line = (int)threadIdx.x / COLS; line < ROWS / 2; line += THREADS / COLS) {
                int64_t row = result.row + line / 16 * 32 + 16 * half + line % 16;
                int64_t col = result.col + threadIdx.x % COLS;
                if (row >= result.end || col >= op.y.cols)
                    break;
                Values<1> value = {staged[line * (COLS + 1) + threadIdx.x % COLS] * op.scale};
                if (op.dropout.active)
                    op.dropout.apply(value, row, col);
                if (op.bias.present)
                    add(value, read<1>(op.bias, 0, first_bias + col));
                if (op.addend.present)
                    add(value, read<1>(op.addend, row, col));
                write(op.y, row, col, value);
            }
        }
    }

    NPP_DEVICE void run() const {
        int group;
        int64_t top, left = (int64_t)blockIdx.y * COLS;
        if (!find(group, top))
            return;
        NppRows tokens = npp_group_rows(op.starts + group, 1, op.a.matrix.rows);
        NppRows own = {group * op.height, (group + 1) * op.height};
        NppRows rows = A_DOWN ? own : tokens, right = A_DOWN ? tokens : own;
        int64_t depth = A_DOWN ? tokens.end - tokens.first : op.a.matrix.cols;
        if (depth == 0 && op.addend.data == op.y.data)
            return;
        if (op.b.matrix.dtype > NPP_INT8)
            Octet<false>::prepare(op.b.packed);

        Left a = {shared_memory() + TABLE_BYTES};
        Right b = {a.data + Left::BYTES};
        Sums sums = {};
        bool has_rows = rows.first + top + threadIdx.x / 32 * 32 < rows.end;
#pragma unroll 1
        for (int64_t k = 0; k < depth; k += DEPTH) {
            __syncthreads();
            a.template load<THREADS>(
                op.a, {tokens.first + (A_DOWN ? k : top), tokens.end, A_DOWN ? top : k});
            b.template load<THREADS>(
                op.b, {right.first + (B_DOWN ? k : left), right.end, B_DOWN ? left : k});
            __syncthreads();
            if (!has_rows)
                continue;
            if constexpr (TYPE == NPP_F32)
                multiply_plainly(sums, a, b);
            else
                multiply_by_mma(sums, a, b);
        }
        store(sums, {rows.first + top, rows.end, left}, own.first);
    }

    static void issue(Call &call, const Operands &op) {
        int64_t tokens = op.a.matrix.rows;
        int64_t tiles = A_DOWN ? op.groups * pieces(op.height, ROWS)
                               : lesser(tokens, pieces(tokens, ROWS) + op.groups - 1);
        size_t bytes = greater<size_t>(Left::BYTES + Right::BYTES, ROWS / 2 * (COLS + 1) * 4);
        call.launch(Grouped{{}, op}, tiles, (int)pieces(op.y.cols, COLS), TABLE_BYTES + bytes);
    }
};

template <Way WAY> void multiply(Call &call, const Operands &op) {
    NppDtype compute = call.op.attrs.compute;
    if (compute == NPP_F32)
        Grouped<NPP_F32, WAY>::issue(call, op);
    else if (compute == NPP_F16)
        Grouped<NPP_F16, WAY>::issue(call, op);
    else
        Grouped<NPP_BF16, WAY>::issue(call, op);
}

/* Rows that are in no group get the addend alone. */
struct PassOver {
    Matrix y, addend;
    const int32_t *starts;
    int groups;

    template <int W> NPP_DEVICE void at(int64_t row, int64_t col) const {
        if (row < starts[0] || row >= starts[groups])
            write(y, row, col, addend.present ? read<W>(addend, row, col) : Values<W>{});
    }
};

void pass_over(Call &call, const Operands &op) {
    if (op.addend.data != op.y.data)
        each_element(call, PassOver{op.y, op.addend, op.starts, op.groups}, op.y.rows, op.y.cols,
                     op.y.wide());
}

/* `addend` is the number of that operand, which `starts` follows. */
Operands operands_of(const Call &call, int addend, int64_t stacked_rows) {
    const NppAttrs &attrs = call.op.attrs;
    auto *starts = (const int32_t *)call.in(addend + 1).data;
    return {call.out(0),
            {},
            call.in(addend),
            Source::of(call.in(0)),
            Source::of(call.in(1)),
            {},
            attrs.scale,
            starts ? starts + attrs.offset : nullptr,
            attrs.groups,
            stacked_rows / attrs.groups};
}

Dropout dropout_of(const Call &call) {
    return Dropout::of(call.op.attrs, call.op.in[2]);
}

} // namespace

void grouped_linear(Call &call) {
    Operands op = operands_of(call, 6, call.in(1).rows);
    pass_over(call, op);
    if (call.in(3).present) {
        Operands adapter = op;
        adapter.a = Source::of(call.in(3)), adapter.b = Source::of(call.in(4)), adapter.scale = 1;
        multiply<FORWARD>(call, adapter);
        op.addend = op.y;
    }
    op.a.dropout = dropout_of(call), op.bias = call.in(5);
    multiply<FORWARD>(call, op);
}

void grouped_linear_dx(Call &call) {
    Operands op = operands_of(call, 3, call.in(1).rows);
    op.dropout = dropout_of(call);
    pass_over(call, op);
    multiply<INPUT_GRADIENT>(call, op);
}

void grouped_linear_dw(Call &call) {
    Operands op = operands_of(call, 3, call.out(0).rows);
    op.b.dropout = dropout_of(call);
    multiply<WEIGHT_GRADIENT>(call, op);
}

} // namespace npp
