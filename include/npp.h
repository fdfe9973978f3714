/* npplua as a library: a Lua 5.4 state in which `require "npp"` works.
 *
 * The devices belong to the process, so one state at a time may hold the engine, and one thread at
 * a time may use that state. The library handles no signal, except SIGTERM while npp.train runs. */
#ifndef NPP_H
#define NPP_H

#ifdef __cplusplus
extern "C" {
#endif

#include <lua.h>

/* As in "0.1.0". */
const char *npp_version(void);

/* A new state with Lua's standard libraries, in which npp can be required; NULL without memory.
 * lua_close frees it, with its models and devices. */
lua_State *npp_open(void);

/* Runs Lua source, which messages call `name`. Returns NULL, with what the source has returned
 * pushed on the stack; or else the error's message, which is pushed instead. */
const char *npp_execute(lua_State *L, const char *source, const char *name);

/* Stops the engine's present or next work, with the error "interrupted": training first saves a
 * checkpoint. Any thread may call it, and so may a signal handler. */
void npp_stop(void);

/* For a state of your own: luaL_requiref(L, "npp", luaopen_npp, 0). */
int luaopen_npp(lua_State *L);

#ifdef __cplusplus
}
#endif

#endif
