/* The Lua modules that are compiled in. */
#ifndef NPP_MODULES_H
#define NPP_MODULES_H

#include <lua.h>

typedef struct {
    const char *module, *chunk_name, *source;
} NppEmbedded;

/* cmake/embed_lua.cmake writes it. It ends with an entry whose module is NULL. */
extern const NppEmbedded npp_embedded[];

/* Puts them, and the engine's own, in package.preload. */
void npp_modules_preload(lua_State *L);

#endif
