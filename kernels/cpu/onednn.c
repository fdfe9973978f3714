/* oneDNN's matmul primitive, for versions 2.6 and 3. Each thread keeps those it has used. */
#include "onednn.h"

#include <dnnl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* From OpenMP's runtime. No directive is used here, so its header need not be installed. */
void omp_set_num_threads(int count);

enum { KEPT = 64, OPERANDS = 3 };

typedef struct {
    NppOnednnShape shape;
    dnnl_primitive_t primitive; /* NULL in an unused entry */
    dnnl_memory_t operands[OPERANDS];
} Matmul;

typedef struct {
    dnnl_stream_t stream;
    unsigned oldest;
    Matmul matmuls[KEPT];
} Cache;

static dnnl_engine_t engine; /* lasts as long as the process */
static pthread_key_t cache_key;

static void matmul_clear(Matmul *matmul) {
    dnnl_primitive_destroy(matmul->primitive);
    for (int i = 0; i < OPERANDS; i++) {
        dnnl_memory_destroy(matmul->operands[i]);
    }
    *matmul = (Matmul){0};
}

static void cache_free(void *data) {
    Cache *cache = data;
    for (int i = 0; i < KEPT; i++) {
        matmul_clear(&cache->matmuls[i]);
    }
    dnnl_stream_destroy(cache->stream);
    free(cache);
}

static void start_engine(void) {
    if (pthread_key_create(&cache_key, cache_free) == 0) {
        (void)dnnl_engine_create(&engine, dnnl_cpu, 0);
    }
}

static Cache *thread_cache(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_engine);
    if (!engine) {
        return NULL;
    }
    Cache *cache = pthread_getspecific(cache_key);
    if (cache) {
        return cache;
    }
    omp_set_num_threads(1); /* for this thread: the team does the dividing */
    cache = calloc(1, sizeof *cache);
    if (cache && (dnnl_stream_create(&cache->stream, engine, dnnl_stream_default_flags) ||
                  pthread_setspecific(cache_key, cache))) {
        cache_free(cache);
        return NULL;
    }
    return cache;
}

/* The two versions differ in how an operation is described. */
static bool describe(dnnl_primitive_desc_t *description, const NppOnednnShape *shape,
                     dnnl_primitive_attr_t attributes) {
    const dnnl_dims_t sizes[OPERANDS] = {
        {shape->rows, shape->depth}, {shape->depth, shape->cols}, {shape->rows, shape->cols}};
    const dnnl_dims_t strides[OPERANDS] = {{shape->a_row_stride, shape->a_depth_stride},
                                           {shape->b_depth_stride, shape->b_col_stride},
                                           {shape->c_row_stride, 1}};
    dnnl_data_type_t type = shape->dtype == NPP_INT8   ? dnnl_s8
                            : shape->dtype == NPP_BF16 ? dnnl_bf16
                                                       : dnnl_f32;
    const dnnl_data_type_t types[OPERANDS] = {type, type, type == dnnl_s8 ? dnnl_s32 : dnnl_f32};
    dnnl_memory_desc_t layouts[OPERANDS] = {0};
    bool ok = true;
#if DNNL_VERSION_MAJOR >= 3
    for (int i = 0; ok && i < OPERANDS; i++)
        ok = !dnnl_memory_desc_create_with_strides(&layouts[i], 2, sizes[i], types[i], strides[i]);
    ok = ok && !dnnl_matmul_primitive_desc_create(description, engine, layouts[0], layouts[1], NULL,
                                                  layouts[2], attributes);
    for (int i = 0; i < OPERANDS; i++)
        dnnl_memory_desc_destroy(layouts[i]);
    return ok;
#else
    for (int i = 0; ok && i < OPERANDS; i++) {
        ok = !dnnl_memory_desc_init_by_strides(&layouts[i], 2, sizes[i], types[i], strides[i]);
    }
    dnnl_matmul_desc_t matmul;
    return ok && !dnnl_matmul_desc_init(&matmul, &layouts[0], &layouts[1], NULL, &layouts[2]) &&
           !dnnl_primitive_desc_create(description, &matmul, attributes, engine, NULL);
#endif
}

static bool append_sum(dnnl_post_ops_t post_ops) {
#if DNNL_VERSION_MAJOR >= 3
    return !dnnl_post_ops_append_sum(post_ops, 1, 0, dnnl_data_type_undef);
#else
    return !dnnl_post_ops_append_sum(post_ops, 1);
#endif
}

static bool matmul_create(Matmul *matmul, const NppOnednnShape *shape) {
    static const dnnl_query_t layouts[OPERANDS] = {dnnl_query_src_md, dnnl_query_weights_md,
                                                   dnnl_query_dst_md};
    dnnl_post_ops_t post_ops = NULL;
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_primitive_desc_t description = NULL;
    bool ok = !dnnl_post_ops_create(&post_ops) && (!shape->accumulate || append_sum(post_ops)) &&
              !dnnl_primitive_attr_create(&attributes) &&
              !dnnl_primitive_attr_set_post_ops(attributes, post_ops) &&
              describe(&description, shape, attributes) &&
              !dnnl_primitive_create(&matmul->primitive, description);
    for (int i = 0; ok && i < OPERANDS; i++) {
        ok = !dnnl_memory_create(&matmul->operands[i],
                                 dnnl_primitive_desc_query_md(description, layouts[i], 0), engine,
                                 DNNL_MEMORY_NONE);
    }
    dnnl_primitive_desc_destroy(description);
    dnnl_primitive_attr_destroy(attributes);
    dnnl_post_ops_destroy(post_ops);
    if (ok) {
        matmul->shape = *shape;
    } else {
        matmul_clear(matmul);
    }
    return ok;
}

static Matmul *find_matmul(Cache *cache, const NppOnednnShape *shape) {
    for (Matmul *matmul = cache->matmuls; matmul < cache->matmuls + KEPT; matmul++) {
        if (memcmp(&matmul->shape, shape, sizeof *shape) == 0) {
            return matmul;
        }
    }
    Matmul *matmul = &cache->matmuls[cache->oldest++ % KEPT];
    matmul_clear(matmul);
    return matmul_create(matmul, shape) ? matmul : NULL;
}

bool npp_onednn_multiply(const NppOnednnShape *shape, const void *a, const void *b, void *c) {
    Cache *cache = thread_cache();
    Matmul *matmul = cache ? find_matmul(cache, shape) : NULL;
    if (!matmul) {
        return false;
    }
    const dnnl_exec_arg_t arguments[OPERANDS] = {{DNNL_ARG_SRC, matmul->operands[0]},
                                                 {DNNL_ARG_WEIGHTS, matmul->operands[1]},
                                                 {DNNL_ARG_DST, matmul->operands[2]}};
    return !dnnl_memory_set_data_handle(matmul->operands[0], (void *)a) &&
           !dnnl_memory_set_data_handle(matmul->operands[1], (void *)b) &&
           !dnnl_memory_set_data_handle(matmul->operands[2], c) &&
           !dnnl_primitive_execute(matmul->primitive, cache->stream, OPERANDS, arguments) &&
           !dnnl_stream_wait(cache->stream);
}

/* Each level's constant includes the bits of those that it extends. */
static bool has_level(unsigned level) {
    return (dnnl_get_effective_cpu_isa() & level) == level;
}

bool npp_onednn_has_amx(void) {
    return has_level(dnnl_cpu_isa_avx512_core_amx);
}

bool npp_onednn_has_vnni(void) {
    return has_level(dnnl_cpu_isa_avx512_core_vnni);
}

void npp_onednn_version(char *text, size_t size) {
    const dnnl_version_t *version = dnnl_version();
    (void)snprintf(text, size, "oneDNN %d.%d.%d", version->major, version->minor, version->patch);
}
