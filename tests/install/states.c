/* The C interface: results, errors, stopping, and one state at a time. */
#include <assert.h>
#include <npp.h>
#include <string.h>

static const char sum[] = "return require('npp').tensor({ 1, 2, 3 }):sum():item(), 'more'";

static int fails_with(lua_State *L, const char *source, const char *words) {
    int top = lua_gettop(L);
    const char *problem = npp_execute(L, source, "source");
    return problem && strstr(problem, words) && lua_gettop(L) == top + 1;
}

int main(void) {
    lua_State *first = npp_open(), *second = npp_open();
    assert(!npp_execute(first, sum, "sum") && lua_gettop(first) == 2);
    assert(lua_tonumber(first, 1) == 6);
    assert(fails_with(first, "return +", "source:1:"));
    assert(fails_with(first, "error({})", "table"));
    npp_stop();
    assert(fails_with(first, sum, "interrupted"));
    assert(!npp_execute(first, sum, "sum"));

    assert(fails_with(second, sum, "another Lua state"));
    lua_close(second);
    assert(!npp_execute(first, sum, "sum"));
    lua_close(first);

    lua_State *third = npp_open();
    assert(!npp_execute(third, sum, "sum") && lua_tonumber(third, 1) == 6);
    lua_close(third);
    return 0;
}
