/* The context, and the way from an op's number to its function. */
#include "steps.cuh"

namespace npp {

const Listing *Listing::first = nullptr;

static void run_op(Call &call) {
    switch (call.op.op) {
    case NPP_OP_FILL:
        return op_fill(call);
    case NPP_OP_CAST:
        return op_cast(call);
    case NPP_OP_QUANTIZE:
        return op_quantize(call);
    case NPP_OP_TRANSPOSE:
        return op_transpose(call);
    case NPP_OP_UNARY:
        return op_unary(call);
    case NPP_OP_UNARY_BACK:
        return op_unary_back(call);
    case NPP_OP_BINARY:
        return op_binary(call);
    case NPP_OP_SUM:
        return op_sum(call);
    case NPP_OP_ARGMAX:
        return op_argmax(call);
    case NPP_OP_RANK:
        return op_rank(call);
    case NPP_OP_DISPATCH:
        return op_dispatch(call);
    case NPP_OP_COLUMNS:
        return op_columns(call);
    case NPP_OP_COLUMNS_BACK:
        return op_columns_back(call);
    case NPP_OP_GATHER:
        return op_gather(call);
    case NPP_OP_SCATTER_ADD:
        return op_scatter_add(call);
    case NPP_OP_SCATTER:
        return op_scatter(call);
    case NPP_OP_DROPOUT:
        return op_dropout(call);
    case NPP_OP_NOISE:
        return op_noise(call);
    case NPP_OP_NORM:
        return op_norm(call);
    case NPP_OP_NORM_BACK:
        return op_norm_back(call);
    case NPP_OP_UNFOLD:
        return op_unfold(call);
    case NPP_OP_FOLD:
        return op_fold(call);
    case NPP_OP_POOL:
        return op_pool(call);
    case NPP_OP_POOL_BACK:
        return op_pool_back(call);
    case NPP_OP_GROUP_NORM:
        return op_group_norm(call);
    case NPP_OP_GROUP_NORM_BACK:
        return op_group_norm_back(call);
    case NPP_OP_ROPE_TABLE:
        return op_rope_table(call);
    case NPP_OP_ROPE:
        return op_rope(call);
    case NPP_OP_LINEAR:
        return op_linear(call);
    case NPP_OP_LINEAR_DX:
        return op_linear_dx(call);
    case NPP_OP_LINEAR_DW:
        return op_linear_dw(call);
    case NPP_OP_ATTENTION:
        return op_attention(call);
    case NPP_OP_ATTENTION_BACK:
        return op_attention_back(call);
    case NPP_OP_ATTENTION_BIAS_BACK:
        return op_attention_bias_back(call);
    case NPP_OP_TOKEN_LOGPROBS:
        return op_token_logprobs(call);
    case NPP_OP_PICK_LOGITS:
        return op_pick_logits(call);
    case NPP_OP_PICK_LOGITS_BACK:
        return op_pick_logits_back(call);
    case NPP_OP_SUM_SQUARES:
        return op_sum_squares(call);
    case NPP_OP_ROW_SQUARES:
        return op_row_squares(call);
    case NPP_OP_ADAMW:
        return op_adamw(call);
    case NPP_OP_COUNT:
        break;
    }
    call.fail("cannot launch a kernel", "the op is unknown");
}

bool can_compute(const NppCudaContext &context, const NppLaunch &launch, NppError *error) {
    bool multiplies = launch.op >= NPP_OP_LINEAR && launch.op <= NPP_OP_TOKEN_LOGPROBS;
    return !multiplies || launch.attrs.compute != NPP_BF16 || context.architecture >= 80 ||
           npp_fail(error, "dtype \"bf16\" needs sm_80 or later, and this is sm_%d: use \"f16\"",
                    context.architecture);
}

static cudaError_t describe_device(NppCudaContext &context) {
    int device = 0, major = 0, minor = 0;
    cudaError_t status = cudaGetDevice(&device);
    auto ask = [&](int &value, cudaDeviceAttr attribute) {
        if (status == cudaSuccess)
            status = cudaDeviceGetAttribute(&value, attribute, device);
    };
    ask(major, cudaDevAttrComputeCapabilityMajor);
    ask(minor, cudaDevAttrComputeCapabilityMinor);
    ask(context.multiprocessors, cudaDevAttrMultiProcessorCount);
    ask(context.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    context.architecture = 10 * major + minor;
    return status;
}

} // namespace npp

bool npp_cuda_init(NppCudaContext *context, cudaStream_t stream, NppError *error) {
    *context = {};
    context->stream = stream;
    cudaError_t status = npp::describe_device(*context);
    for (auto *kernel = npp::Listing::first; kernel && status == cudaSuccess; kernel = kernel->next)
        if (kernel->runs_on(context->architecture))
            status = npp::prepare_kernel(kernel->function, context->shared_bytes);
    if (status != cudaSuccess)
        return npp_fail(error, "cannot load the kernels for sm_%d: %s", context->architecture,
                        cudaGetErrorString(status));
    cublasStatus_t created = cublasLtCreate(&context->blas);
    if (created == CUBLAS_STATUS_SUCCESS)
        return true;
    context->blas = nullptr;
    return npp_fail(error, "cannot start cuBLASLt: %s", cublasLtGetStatusString(created));
}

void npp_cuda_destroy(NppCudaContext *context) {
    if (context->blas)
        (void)cublasLtDestroy(context->blas);
    *context = {};
}

size_t npp_cuda_workspace(const NppCudaContext *context, const NppLaunch *launch) {
    npp::Call call{*context, *launch, nullptr};
    npp::run_op(call);
    return call.peak;
}

bool npp_cuda_launch(NppCudaContext *context, const NppLaunch *launch, NppError *error) {
    if (!npp::can_compute(*context, *launch, error))
        return false;
    npp::Call call{*context, *launch, error};
    npp::run_op(call);
    return !call.failed;
}
