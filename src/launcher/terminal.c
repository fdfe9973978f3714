/* Line editing by libedit, with history and completion; and the REPL's side of Ctrl-C. */
#include "launcher/terminal.h"

#include "launcher/ctrl_c.h"

#include <histedit.h>
#include <lauxlib.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HISTORY_ENTRIES = 1000 };
enum { PROMPT = 1, COMPLETE }; /* the arguments of `read_line` */

/* There is one terminal, so there is one editor, which lasts as long as the process. */
static struct {
    EditLine *editor;
    History *entries;
    FILE *screen;
    lua_State *L; /* within `read_line` */
    bool cancelled;
} terminal;

static const char *prompt(EditLine *editor) {
    (void)editor;
    return lua_tostring(terminal.L, PROMPT);
}

static int call_completer(lua_State *L) {
    const LineInfo *line = el_line(terminal.editor);
    lua_pushlstring(L, line->buffer, (size_t)(line->cursor - line->buffer));
    lua_call(L, 1, 2);
    return 2;
}

/* A Lua error must not jump through libedit, so a completer that fails completes nothing. */
static unsigned char on_tab(EditLine *editor, int key) {
    (void)key;
    lua_State *L = terminal.L;
    unsigned char outcome = CC_REFRESH;
    lua_pushcfunction(L, call_completer);
    lua_pushvalue(L, COMPLETE);
    if (lua_pcall(L, 1, 2, 0) == LUA_OK) {
        if (lua_type(L, -2) == LUA_TSTRING) {
            (void)el_insertstr(editor, lua_tostring(L, -2));
        }
        if (lua_type(L, -1) == LUA_TSTRING) {
            (void)fprintf(terminal.screen, "\n%s\n", lua_tostring(L, -1));
            outcome = CC_REDISPLAY;
        }
    }
    lua_settop(L, COMPLETE);
    return outcome;
}

static unsigned char on_ctrl_c(EditLine *editor, int key) {
    (void)key;
    terminal.cancelled = true;
    el_push(editor, "\n");
    return CC_NORM;
}

static unsigned char on_ctrl_z(EditLine *editor, int key) {
    (void)editor, (void)key;
    (void)kill(0, SIGTSTP);
    return CC_REDISPLAY;
}

static void bind_key(const char *key, const char *name, unsigned char (*action)(EditLine *, int)) {
    if (action) {
        el_set(terminal.editor, EL_ADDFN, name, name, action);
    }
    el_set(terminal.editor, EL_BIND, key, name, NULL);
}

static History *new_history(lua_State *L) {
    HistEvent event;
    History *entries = history_init();
    if (!entries) {
        luaL_error(L, "not enough memory");
    }
    history(entries, &event, H_SETSIZE, HISTORY_ENTRIES);
    history(entries, &event, H_SETUNIQUE, 1);
    return entries;
}

static void open_editor(lua_State *L) {
    if (terminal.editor) {
        return;
    }
    terminal.entries = new_history(L);
    terminal.screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    terminal.editor = el_init("npplua", stdin, terminal.screen, stderr);
    if (!terminal.editor) {
        luaL_error(L, "not enough memory");
    }
    el_set(terminal.editor, EL_EDITOR, "emacs");
    el_set(terminal.editor, EL_PROMPT, prompt);
    el_set(terminal.editor, EL_HIST, history, terminal.entries);
    el_set(terminal.editor, EL_SIGNAL, 1);
    /* At the prompt Ctrl-C is a key: a signal that came just before the read would not end it. */
    el_set(terminal.editor, EL_SETTY, "-d", "-isig", NULL);
    bind_key("^C", "npp-cancel", on_ctrl_c);
    bind_key("^Z", "npp-suspend", on_ctrl_z);
    bind_key("^I", "npp-complete", on_tab);
    bind_key("^R", "em-inc-search-prev", NULL);
    bind_key("^W", "ed-delete-prev-word", NULL);
    bind_key("\033[3~", "ed-delete-next-char", NULL);
    el_source(terminal.editor, NULL);
}

/* read_line(prompt, complete) -> the line; false after Ctrl-C; nil at the end of input. */
static int read_line(lua_State *L) {
    luaL_checkstring(L, PROMPT);
    lua_settop(L, COMPLETE);
    open_editor(L);
    npp_ctrl_c_follow(L);
    terminal.L = L;
    terminal.cancelled = false;
    npp_ctrl_c_forget();
    el_set(terminal.editor, EL_PREP_TERM, 1); /* or keys would be echoed until after the prompt */
    int count = 0;
    const char *line = el_gets(terminal.editor, &count);
    if (npp_ctrl_c_forget() || terminal.cancelled) {
        lua_pushboolean(L, false);
    } else if (line && count > 0) {
        size_t length = strlen(line);
        lua_pushlstring(L, line, length - (length > 0 && line[length - 1] == '\n'));
    } else {
        lua_pushnil(L);
    }
    return 1;
}

/* A path such as /dev/null keeps no history: libedit would change its mode. */
static bool is_special(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISREG(status.st_mode);
}

/* recall(path) reads the history of earlier runs. */
static int recall(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    HistEvent event;
    open_editor(L);
    if (!is_special(path)) {
        history(terminal.entries, &event, H_LOAD, path);
    }
    return 0;
}

/* remember(text, path) -> whether it was saved. The file is read first, since other REPLs add to it
 * too. libedit makes it private to the user. */
static int remember(lua_State *L) {
    const char *text = luaL_checkstring(L, 1);
    const char *path = luaL_optstring(L, 2, NULL);
    HistEvent event;
    bool saved = true;
    open_editor(L);
    if (text[0]) {
        history(terminal.entries, &event, H_ENTER, text);
    }
    if (text[0] && path && !is_special(path)) {
        History *stored = new_history(L);
        history(stored, &event, H_LOAD, path);
        history(stored, &event, H_ENTER, text);
        saved = history(stored, &event, H_SAVE, path) >= 0;
        history_end(stored);
    }
    lua_pushboolean(L, saved);
    return 1;
}

static int spare_process(lua_State *L) {
    (void)L;
    npp_ctrl_c_spare_process();
    return 0;
}

static int catch_pauses(lua_State *L) {
    lua_pushboolean(L, npp_ctrl_c_catch_pauses(lua_toboolean(L, 1)));
    return 1;
}

static int wants_pause(lua_State *L) {
    lua_pushboolean(L, npp_ctrl_c_wants_pause());
    return 1;
}

static int forget_interrupts(lua_State *L) {
    lua_pushboolean(L, npp_ctrl_c_forget());
    return 1;
}

int luaopen_npp_terminal(lua_State *L) {
    static const luaL_Reg functions[] = {{"read_line", read_line},
                                         {"recall", recall},
                                         {"remember", remember},
                                         {"spare_process", spare_process},
                                         {"catch_pauses", catch_pauses},
                                         {"wants_pause", wants_pause},
                                         {"forget_interrupts", forget_interrupts},
                                         {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
