/* The kernel of every op, for the instruction set being compiled. */
#include "launch.h"

#define OPS(PLAIN, WITH_WORKSPACE)                                                                 \
    PLAIN(FILL, fill)                                                                              \
    PLAIN(CAST, cast)                                                                              \
    WITH_WORKSPACE(QUANTIZE, quantize)                                                             \
    PLAIN(TRANSPOSE, transpose)                                                                    \
    PLAIN(UNARY, unary)                                                                            \
    PLAIN(UNARY_BACK, unary_back)                                                                  \
    PLAIN(BINARY, binary)                                                                          \
    PLAIN(SUM, sum)                                                                                \
    PLAIN(ARGMAX, argmax)                                                                          \
    PLAIN(RANK, rank)                                                                              \
    PLAIN(DISPATCH, dispatch)                                                                      \
    PLAIN(COLUMNS, columns)                                                                        \
    PLAIN(COLUMNS_BACK, columns_back)                                                              \
    PLAIN(GATHER, gather)                                                                          \
    WITH_WORKSPACE(SCATTER_ADD, scatter_add)                                                       \
    PLAIN(SCATTER, scatter)                                                                        \
    PLAIN(DROPOUT, dropout)                                                                        \
    PLAIN(NOISE, noise)                                                                            \
    PLAIN(NORM, norm)                                                                              \
    PLAIN(NORM_BACK, norm_back)                                                                    \
    PLAIN(UNFOLD, unfold)                                                                          \
    PLAIN(FOLD, fold)                                                                              \
    PLAIN(POOL, pool)                                                                              \
    PLAIN(POOL_BACK, pool_back)                                                                    \
    PLAIN(GROUP_NORM, group_norm)                                                                  \
    PLAIN(GROUP_NORM_BACK, group_norm_back)                                                        \
    PLAIN(ROPE_TABLE, rope_table)                                                                  \
    PLAIN(ROPE, rope)                                                                              \
    WITH_WORKSPACE(LINEAR, linear)                                                                 \
    PLAIN(LINEAR_DX, linear_dx)                                                                    \
    PLAIN(LINEAR_DW, linear_dw)                                                                    \
    PLAIN(ATTENTION, attention)                                                                    \
    PLAIN(ATTENTION_BIAS_BACK, attention_bias_back)                                                \
    WITH_WORKSPACE(ATTENTION_BACK, attention_back)                                                 \
    WITH_WORKSPACE(TOKEN_LOGPROBS, token_logprobs)                                                 \
    PLAIN(PICK_LOGITS, pick_logits)                                                                \
    PLAIN(PICK_LOGITS_BACK, pick_logits_back)                                                      \
    PLAIN(SUM_SQUARES, sum_squares)                                                                \
    PLAIN(ROW_SQUARES, row_squares)                                                                \
    PLAIN(ADAMW, adamw)

#define DECLARE(op, name) KERNEL(name);
#define DECLARE_BOTH(op, name)                                                                     \
    KERNEL(name);                                                                                  \
    WORKSPACE(name);
OPS(DECLARE, DECLARE_BOTH)

#define COUNT(op, name) LISTED_##op,
enum { OPS(COUNT, COUNT) LISTED };
_Static_assert((int)LISTED == (int)NPP_OP_COUNT, "an op has no kernel");

#define ENTRY(op, name) [NPP_OP_##op] = {PER_ISA(npp_kernel_##name), NULL},
#define ENTRY_BOTH(op, name)                                                                       \
    [NPP_OP_##op] = {PER_ISA(npp_kernel_##name), PER_ISA(npp_workspace_##name)},
const NppKernels PER_ISA(npp_kernels) = {HAS_BF16, {OPS(ENTRY, ENTRY_BOTH)}};
