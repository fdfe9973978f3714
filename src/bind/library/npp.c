/* What libnpp exports: to a program that embeds it, and to a Lua interpreter that requires it. */
#include "npp.h"

#include "base/interrupt.h"
#include "bind/library/modules.h"

#include <lauxlib.h>
#include <lualib.h>
#include <string.h>

const char *npp_version(void) {
    return NPP_VERSION;
}

static int open_libraries(lua_State *L) {
    luaL_openlibs(L);
    npp_modules_preload(L);
    return 0;
}

lua_State *npp_open(void) {
    lua_State *L = luaL_newstate();
    if (!L) {
        return NULL;
    }
    lua_pushcfunction(L, open_libraries);
    if (lua_pcall(L, 0, 0, 0) != LUA_OK) {
        lua_close(L);
        return NULL;
    }
    return L;
}

/* Takes the source and its name, as light userdata. */
static int execute(lua_State *L) {
    const char *source = lua_touserdata(L, 1);
    const char *name = lua_pushfstring(L, "=%s", (const char *)lua_touserdata(L, 2));
    if (luaL_loadbufferx(L, source, strlen(source), name, "t") != LUA_OK) {
        return lua_error(L);
    }
    lua_call(L, 0, LUA_MULTRET);
    return lua_gettop(L) - 3;
}

static int describe(lua_State *L) {
    luaL_tolstring(L, 1, NULL);
    return 1;
}

const char *npp_execute(lua_State *L, const char *source, const char *name) {
    lua_pushcfunction(L, describe);
    int handler = lua_gettop(L);
    lua_pushcfunction(L, execute);
    lua_pushlightuserdata(L, (void *)source);
    lua_pushlightuserdata(L, (void *)name);
    int status = lua_pcall(L, 2, LUA_MULTRET, handler);
    lua_remove(L, handler);
    return status == LUA_OK ? NULL : lua_tostring(L, -1);
}

void npp_stop(void) {
    npp_interrupt_raise();
}

int luaopen_npp(lua_State *L) {
    luaL_checkversion(L);
    npp_modules_preload(L);
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_getfield(L, -1, "npp");
    lua_call(L, 0, 1);
    return 1;
}
