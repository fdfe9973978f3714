/* What Ctrl-C does: it stops Lua code, or at a terminal's REPL asks a training run to pause. */
#ifndef NPP_CTRL_C_H
#define NPP_CTRL_C_H

#include <lua.h>
#include <stdbool.h>

void npp_ctrl_c_install(lua_State *L);

/* Each coroutine has its own hook. This one runs what is typed at a prompt, so it is stopped too.
 */
void npp_ctrl_c_follow(lua_State *L);

/* From now on no series of them ends the process, which holds a user's work. */
void npp_ctrl_c_spare_process(void);

/* Takes the flag down and ends a series of them. Returns whether the flag was up. */
bool npp_ctrl_c_forget(void);

/* While pauses are caught, a first Ctrl-C only asks for one, and later ones do as usual. Drops an
 * earlier request, and returns whether they were caught before. */
bool npp_ctrl_c_catch_pauses(bool wanted);
bool npp_ctrl_c_wants_pause(void);

#endif
