/* The module "npp.core", and the handles that its objects are made of. */
#include "bind/bind.h"

#include "base/interrupt.h"

#include <locale.h>

int npp_bind_raise(lua_State *L, const NppError *error) {
    /* Left up, the flag would raise a second error inside the handler of this one. */
    lua_pushstring(L, npp_interrupt_take() ? NPP_INTERRUPTED : error->message);
    return lua_error(L);
}

int npp_bind_check_interrupt(lua_State *L) {
    return npp_interrupt_pending() ? npp_bind_raise(L, &(NppError){NPP_INTERRUPTED}) : 0;
}

static int handle_close(lua_State *L) {
    const NppHandleType *type = lua_touserdata(L, lua_upvalueindex(1));
    void **slot = luaL_checkudata(L, 1, type->name);
    if (*slot) {
        type->release(*slot);
        *slot = NULL;
    }
    return 0;
}

void npp_handle_register(lua_State *L, const NppHandleType *type) {
    luaL_newmetatable(L, type->name);
    lua_newtable(L);
    if (type->methods) {
        luaL_setfuncs(L, type->methods, 0);
    }
    lua_pushlightuserdata(L, (void *)type);
    lua_pushcclosure(L, handle_close, 1);
    lua_pushvalue(L, -1);
    lua_setfield(L, -4, "__gc");
    lua_pushvalue(L, -1);
    lua_setfield(L, -4, "__close");
    lua_setfield(L, -2, "close");
    lua_setfield(L, -2, "__index");
    lua_pop(L, 1);
}

void **npp_handle_push(lua_State *L, const NppHandleType *type) {
    void **slot = lua_newuserdatauv(L, sizeof *slot, 1);
    *slot = NULL;
    luaL_setmetatable(L, type->name);
    return slot;
}

void *npp_handle_check(lua_State *L, int index, const NppHandleType *type) {
    void **slot = luaL_checkudata(L, index, type->name);
    if (!*slot) {
        luaL_error(L, "this %s has been closed", type->name);
    }
    return *slot;
}

int luaopen_npp_core(lua_State *L) {
    if (localeconv()->decimal_point[0] != '.') { /* Lua would write such numbers into files */
        return luaL_error(L, "npp needs an LC_NUMERIC with a decimal point, such as \"C\"");
    }
    lua_newtable(L);
    lua_pushliteral(L, NPP_VERSION);
    lua_setfield(L, -2, "version");
    lua_pushcfunction(L, npp_bind_check_interrupt);
    lua_setfield(L, -2, "check_interrupt");
    npp_bind_hub(L);
    npp_bind_device(L);
    npp_bind_tensor(L);
    npp_bind_numbers(L);
    npp_bind_graph(L);
    npp_bind_program(L);
    npp_bind_ranks(L);
    npp_bind_json(L);
    npp_bind_input(L);
    npp_bind_media(L);
    npp_bind_csv(L);
    npp_bind_spool(L);
    npp_bind_reader(L);
    npp_bind_regex(L);
    npp_bind_unicode(L);
    npp_bind_sampling(L);
    npp_bind_system(L);
    npp_bind_tokenizer(L);
    return 1;
}
