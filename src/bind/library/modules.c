/* Lets a Lua state require the modules that are compiled in. */
#include "bind/library/modules.h"

#include "bind/bind.h"

#include <string.h>

static int load_embedded(lua_State *L) {
    const NppEmbedded *entry = lua_touserdata(L, lua_upvalueindex(1));
    if (luaL_loadbufferx(L, entry->source, strlen(entry->source), entry->chunk_name, "t")) {
        return lua_error(L);
    }
    lua_pushstring(L, entry->module);
    lua_call(L, 1, 1);
    return 1;
}

/* The module "npp.sources": the text of every embedded file by its chunk name, for `help`. */
static int open_sources(lua_State *L) {
    lua_newtable(L);
    for (const NppEmbedded *entry = npp_embedded; entry->module; entry++) {
        lua_pushstring(L, entry->source);
        lua_setfield(L, -2, entry->chunk_name);
    }
    return 1;
}

void npp_modules_preload(lua_State *L) {
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    for (const NppEmbedded *entry = npp_embedded; entry->module; entry++) {
        lua_pushlightuserdata(L, (void *)entry);
        lua_pushcclosure(L, load_embedded, 1);
        lua_setfield(L, -2, entry->module);
    }
    lua_pushcfunction(L, luaopen_npp_core);
    lua_setfield(L, -2, "npp.core");
    lua_pushcfunction(L, open_sources);
    lua_setfield(L, -2, "npp.sources");
    lua_pop(L, 1);
}
