/* Chooses the kernels for this processor. */
#include "kernels.h"

#include <stdlib.h>
#include <string.h>

#include "onednn.h"

typedef struct {
    const char *name;
    const NppKernels *kernels;
    int bits; /* of a vector */
} InstructionSet;

extern const NppKernels npp_kernels_portable;

#ifdef __x86_64__
extern const NppKernels npp_kernels_avx2, npp_kernels_avx512, npp_kernels_avx512_bf16;

/* Each extends the one before. */
static const InstructionSet sets[] = {{"portable", &npp_kernels_portable, 128},
                                      {"avx2", &npp_kernels_avx2, 256},
                                      {"avx512", &npp_kernels_avx512, 512},
                                      {"avx512_bf16", &npp_kernels_avx512_bf16, 512}};

static int best_set(void) {
    /* Every processor with these two also converts f16. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return 0;
    }
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
        return 1;
    }
    return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
}

/* AMD's bf16 dot product does twice the work of an f32 multiply-add. Intel's does no more. */
static bool has_fast_bf16_vectors(void) {
    return __builtin_cpu_is("amd");
}
#else
static const InstructionSet sets[] = {{"portable", &npp_kernels_portable, 128}};

static int best_set(void) {
    return 0;
}

static bool has_fast_bf16_vectors(void) {
    return false;
}
#endif

static bool choose_set(int *set, NppError *error) {
    int best = *set = best_set();
    const char *name = getenv("NPP_CPU_ISA");
    if (!name || !*name) {
        return true;
    }
    char supported[64] = "";
    for (*set = 0; *set <= best; ++*set) {
        if (strcmp(name, sets[*set].name) == 0) {
            return true;
        }
        size_t used = strlen(supported);
        (void)snprintf(supported + used, sizeof supported - used, "%s%s", used ? ", " : "",
                       sets[*set].name);
    }
    return npp_fail(error, "NPP_CPU_ISA is '%s', but this processor supports only: %s", name,
                    supported);
}

bool npp_cpu_choose(NppCpuChoice *choice, NppError *error) {
    int set = 0;
    if (!choose_set(&set, error)) {
        return false;
    }
    const NppKernels *kernels = sets[set].kernels;
    bool amx = kernels->has_bf16 && npp_onednn_has_amx();
    bool onednn = amx || best_set() == 0;
    const char *gemm = getenv("NPP_CPU_GEMM");
    if (gemm && *gemm) {
        onednn = strcmp(gemm, "onednn") == 0;
        if (!onednn && strcmp(gemm, "tiles") != 0) {
            return npp_fail(error, "NPP_CPU_GEMM must be 'tiles' or 'onednn', not '%s'", gemm);
        }
    }
    bool bf16 = (amx && onednn) || (kernels->has_bf16 && has_fast_bf16_vectors());
    *choice = (NppCpuChoice){sets[set].name, kernels, onednn, bf16 ? NPP_BF16 : NPP_F32,
                             npp_codes_choose(sets[set].bits, onednn, error)};
    return choice->multiply_codes != NULL;
}
