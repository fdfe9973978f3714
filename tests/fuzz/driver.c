/* Puts libFuzzer into npplua, as the module "npp.fuzz". It learns from the lines that Lua runs and
 * from the branches of the C parsers alike. */
#include <lauxlib.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerRunDriver(int *argc, char ***argv, int (*test)(const uint8_t *, size_t));
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

enum { COUNTERS = 1 << 16, MOST_OPTIONS = 32 };
enum { TEST = 1, MUTATE, OPTIONS }; /* the arguments of `run` */

__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t counters[COUNTERS];
static lua_State *state;

static void count_edge(uint32_t place) {
    static _Thread_local uint32_t previous;
    place = place * 0x9e3779b9U >> 16;
    counters[(place ^ previous) % COUNTERS]++;
    previous = place >> 1;
}

/* The compiler calls this in each basic block. libFuzzer has a function of that name, which only
 * says that it is not supported, so the linker sends the calls here. */
void __wrap___sanitizer_cov_trace_pc(void) { /* NOLINT(bugprone-reserved-identifier) */
    count_edge((uint32_t)((uintptr_t)__builtin_return_address(0) - (uintptr_t)counters));
}

static void count_line(lua_State *L, lua_Debug *frame) {
    lua_getinfo(L, "S", frame);
    uint32_t function = (uint32_t)(frame->lastlinedefined * 251 + (int)frame->srclen);
    count_edge(function * 1021 + (uint32_t)frame->currentline);
}

static void call(int arguments, int results) {
    if (lua_pcall(state, arguments, results, 0) != LUA_OK) {
        (void)fprintf(stderr, "%s\n", lua_tostring(state, -1));
        abort();
    }
}

static int test(const uint8_t *data, size_t size) {
    lua_pushvalue(state, TEST);
    lua_pushlstring(state, (const char *)data, size);
    lua_sethook(state, count_line, LUA_MASKLINE, 0);
    call(1, 0);
    lua_sethook(state, NULL, 0, 0);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    lua_pushvalue(state, MUTATE);
    lua_pushlstring(state, (const char *)data, size);
    lua_pushinteger(state, seed);
    call(2, 1);
    const char *changed = lua_tolstring(state, -1, &size);
    size = size < room ? size : room;
    memcpy(data, changed, size);
    lua_pop(state, 1);
    return size;
}

/* mutate(bytes) -> them with one of libFuzzer's own changes. */
static int mutate(lua_State *L) {
    size_t size = 0;
    const char *bytes = luaL_checklstring(L, 1, &size);
    luaL_Buffer buffer;
    char *data = luaL_buffinitsize(L, &buffer, size + 256);
    memcpy(data, bytes, size);
    luaL_pushresultsize(&buffer, LLVMFuzzerMutate((uint8_t *)data, size, size + 256));
    return 1;
}

/* run(test, mutate, options...) ends the process. */
static int run(lua_State *L) {
    const char *words[MOST_OPTIONS + 2] = {"npplua"};
    int count = 1;
    for (int i = OPTIONS; i <= lua_gettop(L) && count <= MOST_OPTIONS; i++) {
        words[count++] = luaL_checkstring(L, i);
    }
    char **arguments = (char **)words;
    state = L;
    exit(LLVMFuzzerRunDriver(&count, &arguments, test));
}

int luaopen_npp_fuzz(lua_State *L) {
    static const luaL_Reg functions[] = {{"run", run}, {"mutate", mutate}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
