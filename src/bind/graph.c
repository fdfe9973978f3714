/* Recording. Lua knows a graph's values by their numbers; lua/npp/graph.lua wraps them. */
#include "bind/engine.h"

#include <string.h>

NppId npp_check_value(lua_State *L, int index, const NppGraph *graph) {
    lua_Integer id = lua_tointeger(L, index);
    if (id < 1 || id >= graph->values.count) {
        luaL_error(L, "a value of this graph expected");
    }
    return (NppId)id;
}

static NppGraph *check_graph(lua_State *L) {
    return npp_handle_check(L, 1, &npp_graph_handle);
}

/* A graph to which forward nodes can still be added. */
static NppGraph *check_open(lua_State *L) {
    NppGraph *graph = check_graph(L);
    luaL_argcheck(L, !graph->differentiated, 1, "its backward pass has been derived");
    return graph;
}

static int new_graph(lua_State *L) {
    NppDevice *device = npp_check_device(L, 1);
    bool training = lua_toboolean(L, 2);
    NppError error;
    void **slot = npp_handle_push(L, &npp_graph_handle);
    *slot = npp_graph_new(training, &error);
    return *slot && npp_graph_add_stage(*slot, device, &error) ? 1 : npp_bind_raise(L, &error);
}

static int add_stage(lua_State *L) {
    NppError error;
    return npp_graph_add_stage(check_open(L), npp_check_device(L, 2), &error)
               ? 0
               : npp_bind_raise(L, &error);
}

static int add_extent(lua_State *L) {
    NppError error;
    return npp_graph_add_extent(check_open(L), luaL_checkstring(L, 2), luaL_checkinteger(L, 3),
                                &error)
               ? 0
               : npp_bind_raise(L, &error);
}

static int set_recompute(lua_State *L) {
    npp_graph_set_recompute(check_open(L), lua_toboolean(L, 2));
    return 0;
}

static int push_id(lua_State *L, NppId id, const NppError *error) {
    lua_pushinteger(L, id);
    return id ? 1 : npp_bind_raise(L, error);
}

static int add_input(lua_State *L) {
    NppGraph *graph = check_open(L);
    NppType type = npp_check_shape(L, 4, graph);
    type.dtype = npp_check_dtype(L, 3);
    NppError error;
    return push_id(L, npp_graph_add_input(graph, luaL_checkstring(L, 2), &type, &error), &error);
}

static int add_tensor(lua_State *L) {
    NppTensor *tensor = npp_handle_check(L, 2, &npp_tensor_handle);
    NppError error;
    return push_id(L, npp_graph_add_tensor(check_open(L), tensor, &error), &error);
}

/* The constants of an op are the fields of the table at ATTRS. */
enum { OP = 2, INPUTS, ATTRS, INTO, WHERE };

/* Pushes a field, and says whether it is set. */
static bool has_field(lua_State *L, const char *name) {
    luaL_checkstack(L, 4, NULL);
    return lua_getfield(L, ATTRS, name) != LUA_TNIL;
}

static lua_Number number_field(lua_State *L, const char *name, lua_Number fallback) {
    if (has_field(L, name) && lua_type(L, -1) != LUA_TNUMBER) {
        luaL_error(L, "'%s' must be a number", name);
    }
    return luaL_optnumber(L, -1, fallback);
}

static lua_Integer count_field(lua_State *L, const char *name, lua_Integer most) {
    lua_Number number = number_field(L, name, 0);
    if (!(number >= 0 && number <= (lua_Number)most) || number != (lua_Number)(lua_Integer)number) {
        luaL_error(L, "'%s' must be a whole number from 0 to %I, not %f", name, most, number);
    }
    return (lua_Integer)number;
}

static bool flag_field(lua_State *L, const char *name) {
    return has_field(L, name) && lua_toboolean(L, -1);
}

/* A list of two sizes, down and across; by default both are 1. */
static void pair_field(lua_State *L, const char *name, int32_t pair[2]) {
    bool is_given = has_field(L, name);
    for (int i = 0; i < 2; i++) {
        lua_Integer size = 1;
        if (is_given) {
            bool is_number = lua_istable(L, -1) && lua_rawgeti(L, -1, i + 1) == LUA_TNUMBER;
            size = is_number ? lua_tointeger(L, -1) : 0;
            lua_pop(L, 1);
        }
        if (size < 1 || size > 1 << 14) {
            luaL_error(L, "'%s' must be a list of two whole numbers from 1 to 16384", name);
        }
        pair[i] = (int32_t)size;
    }
}

static NppAttrs check_attrs(lua_State *L) {
    NppAttrs attrs = {0};
    attrs.compute = has_field(L, "compute") ? npp_check_dtype(L, -1) : NPP_F32;
    has_field(L, "fn");
    attrs.function = (NppFunction)luaL_checkoption(L, -1, "identity", npp_function_names);
    attrs.scale = (float)number_field(L, "scale", 1);
    attrs.shift = (float)number_field(L, "shift", 0);
    attrs.epsilon = (float)number_field(L, "epsilon", 0);
    attrs.dropout = (float)number_field(L, "dropout", 0);
    attrs.softcap = (float)number_field(L, "softcap", 0);
    attrs.threshold = (float)number_field(L, "threshold", 0);
    attrs.window = (int32_t)count_field(L, "window", 1 << 29);
    attrs.salt = (uint32_t)count_field(L, "salt", UINT32_MAX);
    attrs.heads = (int32_t)count_field(L, "heads", INT32_MAX);
    attrs.kv_heads = (int32_t)count_field(L, "kv_heads", INT32_MAX);
    attrs.offset = (int32_t)count_field(L, "offset", INT32_MAX);
    attrs.groups = (int32_t)count_field(L, "groups", INT32_MAX);
    pair_field(L, "kernel", attrs.kernel);
    pair_field(L, "stride", attrs.stride);
    pair_field(L, "dilation", attrs.dilation);
    attrs.planar = flag_field(L, "planar");
    attrs.causal = flag_field(L, "causal");
    attrs.center = flag_field(L, "center");
    attrs.inverse = flag_field(L, "inverse");
    attrs.interleaved = flag_field(L, "interleaved");
    return attrs;
}

/* graph:op(op, inputs, attrs, into, where) -> the results. `op` indexes core.ops. */
static int add_op(lua_State *L) {
    NppGraph *graph = check_open(L);
    lua_Integer op = luaL_checkinteger(L, OP);
    luaL_argcheck(L, op >= 1 && op <= NPP_RULE_COUNT, OP, "no such op");
    for (int i = INPUTS; i <= INTO; i++) {
        luaL_checktype(L, i, LUA_TTABLE);
    }
    const char *where = luaL_checkstring(L, WHERE);
    NppNode node = {.op = (NppOp)(op - 1),
                    .attrs = check_attrs(L),
                    .stage = graph->stages.count - 1,
                    .group = graph->group};
    size_t length = strlen(where);
    size_t cut = length < sizeof node.where ? 0 : length - sizeof node.where + 1;
    memcpy(node.where, where + cut, length - cut); /* its end says the most */

    NppRequest request = {.slope = flag_field(L, "slope")};
    NppDtype dtype = NPP_F32;
    NppType shape = {0};
    if (has_field(L, "dtype")) {
        dtype = npp_check_dtype(L, -1);
        request.dtype = &dtype;
    }
    if (has_field(L, "shape")) {
        shape = npp_check_shape(L, -1, graph);
        request.shape = &shape;
    }
    lua_settop(L, WHERE);
    luaL_checkstack(L, NPP_MAX_INPUTS + NPP_MAX_OUTPUTS + LUA_MINSTACK, NULL);
    for (int i = 0; i < NPP_MAX_INPUTS; i++) {
        lua_rawgeti(L, INPUTS, i + 1);
        node.in[i] = lua_toboolean(L, -1) ? npp_check_value(L, -1, graph) : 0;
    }
    for (int i = 0; i < NPP_MAX_OUTPUTS && lua_rawgeti(L, INTO, i + 1) != LUA_TNIL; i++) {
        request.into[i] = npp_handle_check(L, -1, &npp_tensor_handle);
    }
    lua_settop(L, WHERE);
    NppError error;
    if (!npp_graph_add_node(graph, &node, &request, &error)) {
        return npp_bind_raise(L, &error);
    }
    for (int i = 0; i < NPP_MAX_OUTPUTS && node.out[i]; i++) {
        lua_pushinteger(L, node.out[i]);
    }
    return lua_gettop(L) - WHERE;
}

/* graph:describe(value) -> dtype, shape, whether it needs a gradient. */
static int describe(lua_State *L) {
    const NppGraph *graph = check_graph(L);
    const NppValue value = *npp_graph_value(graph, npp_check_value(L, 2, graph));
    lua_pushstring(L, npp_dtype_names[value.type.dtype]);
    lua_createtable(L, value.type.rank, 0);
    for (int i = 0; i < value.type.rank; i++) {
        NppDim dim = value.type.dims[i];
        if (dim.extent) {
            lua_pushstring(L, graph->extents[dim.extent].name);
        } else {
            lua_pushinteger(L, dim.size);
        }
        lua_rawseti(L, -2, i + 1);
    }
    lua_pushboolean(L, value.needs_gradient);
    return 3;
}

/* graph:detach(value), for a result that no op has read yet */
static int detach(lua_State *L) {
    NppGraph *graph = check_open(L);
    npp_graph_value(graph, npp_check_value(L, 2, graph))->needs_gradient = false;
    return 0;
}

static int keep(lua_State *L) {
    NppGraph *graph = check_open(L);
    NppId value = npp_check_value(L, 2, graph);
    void **slot = npp_handle_push(L, &npp_tensor_handle);
    NppError error;
    NppTensor *tensor = npp_graph_keep(graph, value, &error);
    if (!tensor) {
        return npp_bind_raise(L, &error);
    }
    *slot = npp_tensor_retain(tensor);
    return 1;
}

/* graph:differentiate(roots, seeds) */
static int differentiate(lua_State *L) {
    NppGraph *graph = check_open(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    luaL_checktype(L, 3, LUA_TTABLE);
    size_t count = lua_rawlen(L, 2);
    NppId *ids = lua_newuserdatauv(L, 2 * count * sizeof *ids, 0);
    for (size_t i = 0; i < 2 * count; i++) {
        lua_rawgeti(L, i < count ? 2 : 3, (lua_Integer)(i < count ? i : i - count) + 1);
        ids[i] = npp_check_value(L, -1, graph);
        lua_pop(L, 1);
    }
    NppError error;
    return npp_graph_differentiate(graph, ids, ids + count, (int)count, &error)
               ? 0
               : npp_bind_raise(L, &error);
}

static void release_graph(void *graph) {
    npp_graph_release(graph);
}

static const luaL_Reg methods[] = {
    {"stage", add_stage},          {"extent", add_extent}, {"recompute", set_recompute},
    {"input", add_input},          {"tensor", add_tensor}, {"op", add_op},
    {"describe", describe},        {"keep", keep},         {"differentiate", differentiate},
    {"compile", npp_bind_compile}, {"detach", detach},     {NULL, NULL},
};

const NppHandleType npp_graph_handle = {"graph", release_graph, methods};

void npp_bind_graph(lua_State *L) {
    npp_handle_register(L, &npp_graph_handle);
    lua_pushcfunction(L, new_graph);
    lua_setfield(L, -2, "graph");
    lua_createtable(L, NPP_RULE_COUNT, 0);
    for (int op = 0; op < NPP_RULE_COUNT; op++) {
        lua_pushstring(L, npp_rules[op].name);
        lua_rawseti(L, -2, op + 1);
    }
    lua_setfield(L, -2, "ops");
}
