/* Unicode's categories and cases, for the string methods of chat templates, by utf8proc. */
#include "bind/bind.h"

#include <utf8proc.h>

enum { LOWER, UPPER, TITLE };
enum { LONGEST_FOLDING = 3, DOTTED_CAPITAL_I = 0x130 };

static utf8proc_int32_t check_code(lua_State *L) {
    lua_Integer code = luaL_checkinteger(L, 1);
    luaL_argcheck(L, code >= 0 && code <= 0x10ffff, 1, "out of range");
    return (utf8proc_int32_t)code;
}

/* unicode_category(code) -> its two letters, as in "Lu". */
static int category(lua_State *L) {
    lua_pushstring(L, utf8proc_category_string(check_code(L)));
    return 1;
}

/* unicode_case(code, case) -> the character in that case. Some become several, as ß becomes SS:
 * those that do are those whose case folding does. */
static int change_case(lua_State *L) {
    static const char *const cases[] = {"lower", "upper", "title", NULL};
    utf8proc_int32_t code = check_code(L), parts[LONGEST_FOLDING];
    int wanted = luaL_checkoption(L, 2, NULL, cases);
    utf8proc_ssize_t count =
        utf8proc_decompose_char(code, parts, LONGEST_FOLDING, UTF8PROC_CASEFOLD, NULL);
    bool expands = wanted == LOWER ? code == DOTTED_CAPITAL_I : utf8proc_tolower(code) == code;
    if (!expands || count < 2 || count > LONGEST_FOLDING) {
        parts[0] = code;
        count = 1;
    }
    for (int i = 0; i < count; i++) {
        utf8proc_int32_t changed = wanted == UPPER             ? utf8proc_toupper(parts[i])
                                   : wanted == TITLE && i == 0 ? utf8proc_totitle(parts[i])
                                                               : utf8proc_tolower(parts[i]);
        lua_pushfstring(L, "%U", (long)changed);
    }
    lua_concat(L, (int)count);
    return 1;
}

void npp_bind_unicode(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"unicode_category", category}, {"unicode_case", change_case}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
