/* Recording. */
#include "graph/graph.h"

#include <string.h>

NppGraph *npp_graph_new(bool training, NppError *error) {
    NppGraph *graph = npp_zeroed(1, sizeof *graph, error);
    if (graph && !npp_list_push(&graph->values, (NppValue){0}, error)) {
        free(graph);
        return NULL;
    }
    if (graph) {
        graph->references = 1;
        graph->training = training;
    }
    return graph;
}

NppGraph *npp_graph_retain(NppGraph *graph) {
    graph->references++;
    return graph;
}

void npp_graph_release(NppGraph *graph) {
    if (--graph->references > 0) {
        return;
    }
    for (int i = 0; i < graph->values.count; i++) {
        npp_tensor_release(graph->values.items[i].tensor);
        free(graph->values.items[i].input);
    }
    free(graph->values.items);
    free(graph->nodes.items);
    free(graph->stages.items);
    free(graph);
}

bool npp_graph_add_extent(NppGraph *graph, const char *name, int64_t capacity, NppError *error) {
    if (graph->extent_count == NPP_MAX_EXTENTS || capacity < 0 ||
        strlen(name) >= sizeof graph->extents->name) {
        return npp_fail(error, "cannot add the extent '%s'", name);
    }
    NppExtent *extent = &graph->extents[++graph->extent_count];
    memcpy(extent->name, name, strlen(name) + 1);
    extent->capacity = capacity;
    return true;
}

bool npp_graph_add_stage(NppGraph *graph, NppDevice *device, NppError *error) {
    graph->group = 0;
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers */
    return npp_list_push(&graph->stages, device, error);
}

void npp_graph_set_recompute(NppGraph *graph, bool recompute) {
    graph->group = recompute ? ++graph->group_count : 0;
}

static NppId add_value(NppGraph *graph, NppValue value, NppError *error) {
    NppId id = graph->values.count;
    value.storage = value.storage ? value.storage : id;
    if (!npp_list_push(&graph->values, value, error)) {
        return 0;
    }
    if (value.tensor) {
        npp_tensor_retain(value.tensor);
    }
    return id;
}

NppId npp_graph_add_input(NppGraph *graph, const char *name, const NppType *type, NppError *error) {
    char *copy = npp_type_check(type, error) ? npp_zeroed(strlen(name) + 1, 1, error) : NULL;
    NppId id = copy ? add_value(graph, (NppValue){.type = *type}, error) : 0;
    if (!id) {
        free(copy);
        return 0;
    }
    npp_graph_value(graph, id)->input = memcpy(copy, name, strlen(name) + 1);
    return id;
}

NppId npp_graph_add_tensor(NppGraph *graph, NppTensor *tensor, NppError *error) {
    NppValue value = {.type = tensor->type,
                      .tensor = tensor,
                      .needs_gradient = graph->training && tensor->gradient};
    return add_value(graph, value, error);
}

/* Writes "linear(f32[tokens, 64], int8[32, 16])". */
static void describe(const NppGraph *graph, const NppCall *call, FILE *text) {
    (void)fprintf(text, "%s(",
                  call->op == NPP_OP_BINARY || call->op == NPP_OP_UNARY
                      ? npp_function_names[call->attrs.function]
                      : npp_rules[call->op].name);
    const char *separator = "";
    for (int i = 0; i <= NPP_MAX_INPUTS; i++) {
        const NppType *type = i < NPP_MAX_INPUTS ? call->in[i] : call->shape;
        if (!type) {
            continue;
        }
        (void)fprintf(text, "%s%s[", separator,
                      i < NPP_MAX_INPUTS ? npp_dtype_names[type->dtype] : "shape ");
        for (int d = 0; d < type->rank; d++) {
            NppDim dim = type->dims[d];
            (void)(dim.extent
                       ? fprintf(text, "%s%s", d ? ", " : "", graph->extents[dim.extent].name)
                       : fprintf(text, "%s%lld", d ? ", " : "", (long long)dim.size));
        }
        (void)fputc(']', text);
        separator = ", ";
    }
    (void)fputc(')', text);
}

static bool refuse(const NppGraph *graph, const NppCall *call, NppError *error) {
    char description[512] = "";
    FILE *text = fmemopen(description, sizeof description - 1, "w");
    if (text) {
        describe(graph, call, text);
        (void)fclose(text);
    }
    return npp_fail(error, "%s: %s", description, error->message);
}

/* Whether the result changes smoothly with the operands. */
static bool carries_gradient(const NppNode *node, int index, const NppType *result) {
    return (index == 0 || node->op == NPP_OP_ATTENTION) && npp_dtype_is_float(result->dtype) &&
           node->op != NPP_OP_RANK &&
           !(node->op == NPP_OP_BINARY && node->attrs.function == NPP_LESS);
}

bool npp_graph_add_node(NppGraph *graph, NppNode *node, const NppRequest *request,
                        NppError *error) {
    NppCall call = {
        .op = node->op, .attrs = node->attrs, .dtype = request->dtype, .shape = request->shape};
    bool needs_gradient = false;
    for (int i = 0; i < NPP_MAX_INPUTS; i++) {
        const NppValue *operand = npp_graph_value(graph, node->in[i]);
        call.in[i] = node->in[i] ? &operand->type : NULL;
        needs_gradient |= operand->needs_gradient && !node->backward;
    }
    for (int i = 0; i < NPP_MAX_OUTPUTS; i++) {
        call.into[i] = request->into[i] ? &request->into[i]->type : NULL;
    }
    call.slope = request->slope || needs_gradient;
    if (!npp_rule_apply(&call, error)) {
        return refuse(graph, &call, error);
    }
    NppId storage = node->op == NPP_OP_RESHAPE ? npp_graph_value(graph, node->in[0])->storage : 0;
    memset(node->out, 0, sizeof node->out);
    for (int i = 0; i < call.out_count; i++) {
        NppValue result = {.type = call.out[i],
                           .storage = storage,
                           .tensor = request->into[i],
                           .needs_gradient =
                               needs_gradient && carries_gradient(node, i, &call.out[i])};
        node->out[i] = add_value(graph, result, error);
        if (!node->out[i]) {
            return false;
        }
    }
    return npp_list_push(&graph->nodes, *node, error);
}

NppTensor *npp_graph_keep(NppGraph *graph, NppId value, NppError *error) {
    NppValue *kept = npp_graph_value(graph, value);
    bool has_extent = false;
    for (int i = 0; i < kept->type.rank; i++) {
        has_extent |= kept->type.dims[i].extent != 0;
    }
    if (kept->tensor || kept->input || kept->storage != value || has_extent) {
        npp_error_set(error, "only a new result of a fixed size can be kept");
        return NULL;
    }
    kept->tensor = npp_tensor_new(graph->stages.items[graph->stages.count - 1], &kept->type, error);
    return kept->tensor;
}
