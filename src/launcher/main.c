/* The npplua program: a Lua state that holds the engine and its Lua library.
 * The command line itself is handled by lua/npp/cli. */
#include "bind/bind.h"
#include "bind/library/modules.h"
#include "launcher/ctrl_c.h"
#include "launcher/terminal.h"

#include <fcntl.h>
#include <locale.h>
#include <lualib.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* Under OMP_PROC_BIND, the OpenMP runtime that oneDNN loads binds the process to one core before
 * main begins. We have threads of our own, so the mask is noted earlier still, and put back. */
static cpu_set_t first_affinity;

__attribute__((no_sanitize("address", "thread"))) static void note_affinity(void) {
    sched_getaffinity(0, sizeof first_affinity, &first_affinity);
}

__attribute__((section(".preinit_array"),
               used)) static void (*before_libraries)(void) = note_affinity;

/* If one of the three were closed, the next file to be opened would get what is printed. */
static void reserve_standard_streams(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fcntl(descriptor, F_GETFD) < 0) {
            (void)open("/dev/null", O_RDONLY);
        }
    }
}

/* `print` reports no failure, and output that was lost must not pass for a success. */
static void check_output(int status, void *unused) {
    (void)unused;
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        (void)fflush(NULL);
        (void)fputs("npplua: cannot write to standard output\n", stderr);
        _exit(EXIT_FAILURE);
    }
}

/* Takes argv and returns the exit status. */
static int protected_main(lua_State *L) {
    char **argv = lua_touserdata(L, 1);
    luaL_openlibs(L);
    npp_modules_preload(L);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_pushcfunction(L, luaopen_npp_terminal);
    lua_setfield(L, -2, "npp.terminal");
    lua_pushboolean(L, true);
    lua_setfield(L, LUA_REGISTRYINDEX, NPP_MAY_JOIN_RANKS);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "npp.cli");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "main");
    lua_newtable(L);
    for (int i = 0; argv[i]; i++) {
        lua_pushstring(L, argv[i]);
        lua_rawseti(L, -2, i);
    }
    lua_call(L, 1, 1);
    return 1;
}

int main(int argc, char **argv) {
    (void)argc;
    reserve_standard_streams();
    (void)on_exit(check_output, NULL);
    sched_setaffinity(0, sizeof first_affinity, &first_affinity);
    (void)setlocale(LC_CTYPE, "C.UTF-8"); /* the line editor needs it for text beyond ASCII */
    lua_State *main_state = luaL_newstate();
    if (!main_state) {
        (void)fputs("npplua: not enough memory\n", stderr);
        return EXIT_FAILURE;
    }
    npp_ctrl_c_install(main_state);

    lua_pushcfunction(main_state, protected_main);
    lua_pushlightuserdata(main_state, argv);
    int status = EXIT_FAILURE;
    if (lua_pcall(main_state, 1, 1, 0) == LUA_OK) {
        status = (int)lua_tointeger(main_state, -1);
    } else {
        (void)fprintf(stderr, "npplua: %s\n", lua_tostring(main_state, -1));
    }
    (void)signal(SIGINT, SIG_DFL);
    lua_close(main_state);
    return status;
}
