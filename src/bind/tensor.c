/* Tensors' memory. What they compute is in graph.c, and their Lua face in lua/npp/tensor.lua. */
#include "bind/engine.h"

#include <string.h>

NppDtype npp_check_dtype(lua_State *L, int index) {
    return (NppDtype)luaL_checkoption(L, index, NULL, npp_dtype_names);
}

static NppDim check_dim(lua_State *L, const NppGraph *graph) {
    for (int i = 1; graph && lua_type(L, -1) == LUA_TSTRING && i <= graph->extent_count; i++) {
        if (strcmp(lua_tostring(L, -1), graph->extents[i].name) == 0) {
            return (NppDim){graph->extents[i].capacity, i};
        }
    }
    int is_integer = 0;
    lua_Integer size = lua_tointegerx(L, -1, &is_integer);
    if (!is_integer || size < 0) {
        NppError error;
        npp_error_set(&error, "a shape holds whole sizes, not '%s'", luaL_tolstring(L, -1, NULL));
        npp_bind_raise(L, &error);
    }
    return (NppDim){size, 0};
}

NppType npp_check_shape(lua_State *L, int index, const NppGraph *graph) {
    index = lua_absindex(L, index);
    if (!lua_istable(L, index) || lua_rawlen(L, index) > NPP_MAX_RANK) {
        NppError error;
        npp_error_set(&error, "a shape is a list of at most %d sizes", NPP_MAX_RANK);
        npp_bind_raise(L, &error);
    }
    NppType type = {.rank = (int)lua_rawlen(L, index)};
    for (int i = 0; i < type.rank; i++) {
        lua_rawgeti(L, index, i + 1);
        type.dims[i] = check_dim(L, graph);
        lua_pop(L, 1);
    }
    return type;
}

static NppTensor *check_tensor(lua_State *L, int index) {
    return npp_handle_check(L, index, &npp_tensor_handle);
}

static NppTensor *check_filled(lua_State *L, int index) {
    NppTensor *tensor = check_tensor(L, index);
    if (!npp_tensor_is_filled(tensor)) {
        luaL_error(L, "this tensor holds no data");
    }
    return tensor;
}

/* tensor(device, dtype, shape, offloaded, folder) */
static int new_tensor(lua_State *L) {
    NppDevice *device = npp_check_device(L, 1);
    NppType type = npp_check_shape(L, 3, NULL);
    type.dtype = npp_check_dtype(L, 2);
    bool offloaded = lua_toboolean(L, 4);
    const char *folder = luaL_optstring(L, 5, NULL);
    NppError error;
    void **slot = npp_handle_push(L, &npp_tensor_handle);
    *slot = npp_tensor_new(device, &type, &error);
    return *slot && (!offloaded || npp_tensor_declare_offloaded(*slot, folder, &error))
               ? 1
               : npp_bind_raise(L, &error);
}

/* size_of(dtype, shape) -> bytes, without opening a device. */
static int size_of(lua_State *L) {
    NppType type = npp_check_shape(L, 2, NULL);
    type.dtype = npp_check_dtype(L, 1);
    NppError error;
    if (!npp_type_check(&type, &error)) {
        return npp_bind_raise(L, &error);
    }
    lua_pushinteger(L, (lua_Integer)npp_type_bytes(&type, NULL));
    return 1;
}

static int allocate(lua_State *L) {
    NppError error;
    return npp_tensor_allocate(check_tensor(L, 1), &error) ? 0 : npp_bind_raise(L, &error);
}

static int vacate(lua_State *L) {
    npp_tensor_vacate(check_tensor(L, 1));
    return 0;
}

static int is_filled(lua_State *L) {
    lua_pushboolean(L, npp_tensor_is_filled(check_tensor(L, 1)));
    return 1;
}

static int byte_count(lua_State *L) {
    lua_pushinteger(L, (lua_Integer)npp_tensor_bytes(check_tensor(L, 1)));
    return 1;
}

/* write(bytes) fills it; write(bytes, offset) fills a part. */
static int write_bytes(lua_State *L) {
    NppTensor *tensor = check_filled(L, 1);
    size_t length = 0;
    const char *bytes = luaL_checklstring(L, 2, &length);
    size_t total = npp_tensor_bytes(tensor);
    size_t offset = (size_t)luaL_optinteger(L, 3, 0);
    luaL_argcheck(L, offset <= total, 3, "out of range");
    if (lua_isnoneornil(L, 3) ? length != total : length > total - offset) {
        return luaL_error(L, "the tensor has %I bytes, not %I", (lua_Integer)total,
                          (lua_Integer)offset + (lua_Integer)length);
    }
    NppError error;
    return npp_tensor_write(tensor, offset, bytes, length, &error) ? 0 : npp_bind_raise(L, &error);
}

static int read_bytes(lua_State *L) {
    size_t total = npp_tensor_bytes(check_filled(L, 1));
    size_t offset = (size_t)luaL_optinteger(L, 2, 0);
    size_t length = (size_t)luaL_optinteger(L, 3, (lua_Integer)(total - offset));
    luaL_argcheck(L, offset <= total && length <= total - offset, 2, "out of range");
    luaL_Buffer buffer;
    char *bytes = luaL_buffinitsize(L, &buffer, length);
    NppTensor *tensor = check_filled(L, 1); /* the allocation may have run finalizers */
    NppError error;
    if (!npp_tensor_read(tensor, offset, bytes, length, &error)) {
        return npp_bind_raise(L, &error);
    }
    luaL_pushresultsize(&buffer, length);
    return 1;
}

static int move(lua_State *L) {
    NppError error;
    return npp_tensor_move(check_tensor(L, 1), npp_check_device(L, 2), &error)
               ? 0
               : npp_bind_raise(L, &error);
}

static int copy_from(lua_State *L) {
    NppTensor *target = check_filled(L, 1);
    const NppTensor *source = check_filled(L, 2);
    luaL_argcheck(L,
                  target != source && target->type.dtype == source->type.dtype &&
                      npp_type_same_count(&target->type, &source->type) &&
                      npp_tensor_bytes(target) == npp_tensor_bytes(source),
                  2, "another tensor of the same type and size expected");
    NppError error;
    return npp_tensor_copy(target, source, &error) ? 0 : npp_bind_raise(L, &error);
}

static int set_gradient(lua_State *L) {
    NppTensor *tensor = check_tensor(L, 1);
    NppTensor *gradient = lua_isnoneornil(L, 2) ? NULL : check_tensor(L, 2);
    luaL_argcheck(L,
                  !gradient || (gradient != tensor && gradient->type.dtype == NPP_F32 &&
                                npp_type_same_shape(&gradient->type, &tensor->type)),
                  2, "an f32 tensor of the same shape expected");
    NppTensor *old = tensor->gradient;
    tensor->gradient = gradient ? npp_tensor_retain(gradient) : NULL;
    npp_tensor_release(old);
    return 0;
}

/* offloaded_bytes(on_disk) -> what is held now, and the most that was. */
static int offloaded_bytes(lua_State *L) {
    const NppOffloadUse *use = npp_offload_use(lua_toboolean(L, 1));
    lua_pushinteger(L, (lua_Integer)use->bytes);
    lua_pushinteger(L, (lua_Integer)use->peak_bytes);
    return 2;
}

static void release_tensor(void *tensor) {
    npp_tensor_release(tensor);
}

static const luaL_Reg methods[] = {
    {"allocate", allocate},   {"vacate", vacate},
    {"size", byte_count},     {"write", write_bytes},
    {"read", read_bytes},     {"move", move},
    {"copy_from", copy_from}, {"set_gradient", set_gradient},
    {"is_filled", is_filled}, {NULL, NULL},
};

const NppHandleType npp_tensor_handle = {"tensor", release_tensor, methods};

void npp_bind_tensor(lua_State *L) {
    npp_handle_register(L, &npp_tensor_handle);
    static const luaL_Reg functions[] = {{"tensor", new_tensor},
                                         {"size_of", size_of},
                                         {"offloaded_bytes", offloaded_bytes},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
