/* What a compiled graph costs. Segments count from 1 in Lua. */
#include "bind/engine.h"

#include "graph/profile.h"

static void set_integer(lua_State *L, const char *key, size_t value) {
    lua_pushinteger(L, (lua_Integer)value);
    lua_setfield(L, -2, key);
}

int npp_bind_profile(lua_State *L, const NppProgram *program) {
    lua_createtable(L, program->segment_count, 0);
    for (int segment = 0; segment < program->segment_count; segment++) {
        NppProfile profile = npp_profile_segment(program, segment);
        lua_createtable(L, 0, NPP_WORK_COUNT + 1);
        for (int kind = 0; kind < NPP_WORK_COUNT; kind++) {
            lua_pushnumber(L, profile.work[kind]);
            lua_setfield(L, -2, npp_work_names[kind]);
        }
        set_integer(L, "scratch_bytes", profile.scratch_bytes);
        lua_rawseti(L, -2, segment + 1);
    }
    lua_createtable(L, program->pools.count, 0);
    for (int i = 0; i < program->pools.count; i++) {
        const NppPool *pool = &program->pools.items[i];
        lua_createtable(L, 0, 3);
        set_integer(L, "first", (size_t)pool->first_segment + 1);
        set_integer(L, "last", (size_t)pool->last_segment + 1);
        set_integer(L, "bytes", pool->bytes);
        lua_rawseti(L, -2, i + 1);
    }
    return 2;
}
