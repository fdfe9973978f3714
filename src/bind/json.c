/* JSON text to Lua values and back, by Jansson. */
#include "bind/bind.h"

#include <jansson.h>

enum { MAX_DEPTH = 200 };

static void release_json(void *json) {
    json_decref(json);
}

static const NppHandleType document_type = {"npp.Json", release_json, NULL};

typedef struct {
    bool nulls, order;
} Kept;

/* Gives the table on top of the stack the metatable that json.keys reads. */
static void set_key_order(lua_State *L, json_t *object) {
    const char *key = NULL;
    json_t *item = NULL;
    lua_Integer count = 0;
    lua_createtable(L, (int)json_object_size(object), 1);
    json_object_foreach(object, key, item) {
        lua_pushstring(L, key);
        lua_rawseti(L, -2, ++count);
    }
    lua_pushboolean(L, true);
    lua_setfield(L, -2, "is_key_order");
    lua_setmetatable(L, -2);
}

/* Pushes `json`. In a list, and in an object if `kept.nulls`, null becomes the NULL pointer. */
static void push_json(lua_State *L, json_t *json, Kept kept, int depth) {
    if (depth > MAX_DEPTH) {
        luaL_error(L, "nested deeper than %d levels", MAX_DEPTH);
    }
    luaL_checkstack(L, 3, NULL);
    size_t index = 0;
    const char *key = NULL;
    json_t *item = NULL;
    switch (json_typeof(json)) {
    case JSON_OBJECT:
        lua_createtable(L, 0, (int)json_object_size(json));
        json_object_foreach(json, key, item) {
            if (kept.nulls || !json_is_null(item)) {
                push_json(L, item, kept, depth + 1);
                lua_setfield(L, -2, key);
            }
        }
        if (kept.order) {
            set_key_order(L, json);
        }
        break;
    case JSON_ARRAY:
        lua_createtable(L, (int)json_array_size(json), 0);
        json_array_foreach(json, index, item) {
            push_json(L, item, kept, depth + 1);
            lua_rawseti(L, -2, (lua_Integer)index + 1);
        }
        break;
    case JSON_STRING:
        lua_pushlstring(L, json_string_value(json), json_string_length(json));
        break;
    case JSON_INTEGER:
        lua_pushinteger(L, json_integer_value(json));
        break;
    case JSON_REAL:
        lua_pushnumber(L, json_real_value(json));
        break;
    case JSON_NULL:
        lua_pushlightuserdata(L, NULL);
        break;
    default:
        lua_pushboolean(L, json_is_true(json));
    }
}

/* json_decode(text, keep_nulls, keep_order) -> value, or nil, message, line. */
static int decode(lua_State *L) {
    size_t length = 0;
    const char *text = luaL_checklstring(L, 1, &length);
    Kept kept = {.nulls = lua_toboolean(L, 2), .order = lua_toboolean(L, 3)};
    void **json = npp_handle_push(L, &document_type);
    lua_toclose(L, -1);
    json_error_t problem;
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    *json = json_loadb(text, length, flags, &problem);
    if (!*json && json_error_code(&problem) == json_error_numeric_overflow) {
        /* transformers writes 1e30 out in digits as a tokenizer's "no limit". */
        *json = json_loadb(text, length, flags | JSON_DECODE_INT_AS_REAL, &problem);
    }
    if (!*json) {
        lua_pushnil(L);
        lua_pushstring(L, problem.text);
        lua_pushinteger(L, problem.line);
        return 3;
    }
    push_json(L, *json, kept, 0);
    return 1;
}

/* json_quote(text) -> the JSON string, or nil if the text is not UTF-8. */
static int quote(lua_State *L) {
    size_t length = 0;
    const char *text = luaL_checklstring(L, 1, &length);
    size_t room = 6 * length + 2; /* \u0000 is the longest escape */
    luaL_Buffer buffer;
    char *quoted = luaL_buffinitsize(L, &buffer, room);
    json_t *json = json_stringn(text, length);
    size_t size = json_dumpb(json, quoted, room, JSON_ENCODE_ANY);
    json_decref(json);
    luaL_pushresultsize(&buffer, size);
    return size ? 1 : 0;
}

void npp_bind_json(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"json_decode", decode}, {"json_quote", quote}, {NULL, NULL}};
    npp_handle_register(L, &document_type);
    luaL_setfuncs(L, functions, 0);
    lua_pushlightuserdata(L, NULL);
    lua_setfield(L, -2, "json_null");
}
