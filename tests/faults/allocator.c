/* The module "npp.faults", which makes one allocation fail. The linker sends the engine's calls of
 * malloc and its kin here. A new thread counts as an allocation, of its stack. */
#include <errno.h>
#include <lauxlib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef enum { C_HEAP, LUA_HEAP, NEITHER } Heap;

static _Atomic Heap watched = NEITHER;
static atomic_llong made, failing;
static lua_Alloc lua_allocator;

/* Lua collects its garbage and asks once more before it gives up. */
static bool fails(Heap heap) {
    if (watched != heap) {
        return false;
    }
    long long number = ++made;
    if (failing == 0 || number < failing || number > failing + (heap == LUA_HEAP)) {
        return false;
    }
    errno = ENOMEM;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(type, name, parameters, arguments, failure)                                           \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return fails(C_HEAP) ? (failure) : __real_##name arguments;                                \
    }

WRAP(void *, malloc, (size_t size), (size), NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), NULL)
WRAP(void *, realloc, (void *old, size_t size), (old, size), NULL)
WRAP(char *, strdup, (const char *text), (text), NULL)
WRAP(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size), NULL)
WRAP(int, posix_memalign, (void **data, size_t alignment, size_t size), (data, alignment, size),
     ENOMEM)
WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument),
     (thread, attributes, run, argument), EAGAIN)

void __wrap___sanitizer_cov_trace_pc(void) {}
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

static void *allocate_for_lua(void *context, void *old, size_t old_size, size_t size) {
    bool grows = size > (old ? old_size : 0);
    return grows && fails(LUA_HEAP) ? NULL : lua_allocator(context, old, old_size, size);
}

/* call("c" or "lua", number, work) -> how many allocations it made, and what pcall(work) gives.
 * The allocation of that number fails; with 0, none does. */
static int call(lua_State *L) {
    Heap heap = (Heap)luaL_checkoption(L, 1, NULL, (const char *const[]){"c", "lua", NULL});
    failing = luaL_checkinteger(L, 2);
    lua_settop(L, 3);
    void *context = NULL;
    lua_allocator = lua_getallocf(L, &context);
    lua_setallocf(L, allocate_for_lua, context);
    made = 0;
    watched = heap;
    int status = lua_pcall(L, 0, 1, 0);
    watched = NEITHER;
    lua_setallocf(L, lua_allocator, context);
    lua_pushinteger(L, made);
    lua_pushboolean(L, status == LUA_OK);
    lua_pushvalue(L, 3);
    return 3;
}

int luaopen_npp_faults(lua_State *L) {
    static const luaL_Reg functions[] = {{"call", call}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
