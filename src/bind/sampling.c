/* Choosing a token from the bytes of logits, which never become a Lua list. */
#include "bind/bind.h"

#include "sampling/sampling.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { LOGITS = 1, ROW, VOCABULARY, SETTINGS, CHANGES, KEY, RENORMALIZE = SETTINGS, MOST = KEY };

static double setting(lua_State *L, const char *name) {
    lua_getfield(L, SETTINGS, name);
    double value = luaL_checknumber(L, -1);
    lua_pop(L, 1);
    return value;
}

static double add_bias(double logit, double bias) {
    return logit + bias;
}

static double penalize(double logit, double penalty) {
    return logit < 0 ? logit * penalty : logit / penalty;
}

/* Applies one of the changes, a table of amounts by token id. */
static void change(lua_State *L, const char *name, double (*apply)(double, double),
                   NppCandidate *candidates, size_t count) {
    if (lua_getfield(L, CHANGES, name) == LUA_TTABLE) {
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            size_t id = (size_t)lua_tointeger(L, -2);
            if (id < count) {
                double logit = apply(candidates[id].value, lua_tonumber(L, -1));
                candidates[id].value = logit >= -FLT_MAX ? (float)fmin(logit, FLT_MAX) : -INFINITY;
            }
        }
    }
    lua_pop(L, 1);
}

/* Pushes the scratch that holds the row's logits; a large one is freed on return, not left to the
 * collector. */
static NppCandidate *read_row(lua_State *L, luaL_Buffer *scratch, size_t *count) {
    size_t length = 0;
    const char *bytes = luaL_checklstring(L, LOGITS, &length);
    size_t row = (size_t)luaL_checkinteger(L, ROW) - 1;
    *count = (size_t)luaL_checkinteger(L, VOCABULARY);
    luaL_argcheck(L, *count > 0 && *count <= INT32_MAX && row < length / sizeof(float) / *count,
                  ROW, "out of range");
    luaL_checktype(L, CHANGES, LUA_TTABLE);
    NppCandidate *candidates =
        (NppCandidate *)luaL_buffinitsize(L, scratch, *count * sizeof *candidates);
    for (size_t id = 0; id < *count; id++) {
        candidates[id].id = (int32_t)id;
        memcpy(&candidates[id].value, bytes + (row * *count + id) * sizeof(float), sizeof(float));
    }
    return candidates;
}

/* best_tokens(logits, row, vocabulary, renormalize, changes, most) -> ids, scores */
static int best_tokens(lua_State *L) {
    bool renormalize = lua_toboolean(L, RENORMALIZE);
    lua_Integer most = luaL_checkinteger(L, MOST);
    luaL_argcheck(L, most > 0, MOST, "must be positive");
    luaL_Buffer scratch;
    size_t count = 0;
    NppCandidate *candidates = read_row(L, &scratch, &count);
    npp_candidates_log_softmax(candidates, count);
    change(L, "biases", add_bias, candidates, count);
    change(L, "penalties", penalize, candidates, count);
    if (renormalize) {
        npp_candidates_log_softmax(candidates, count);
    }
    count = npp_candidates_best(candidates, count, (size_t)most);
    lua_newtable(L);
    lua_newtable(L);
    for (size_t i = 0; i < count; i++) {
        lua_pushinteger(L, candidates[i].id);
        lua_rawseti(L, -3, (lua_Integer)i + 1);
        lua_pushnumber(L, candidates[i].value);
        lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
    return 2;
}

/* sample(logits, row, vocabulary, settings, changes, key) -> the id, or nil if none is allowed.
 * Without a key -> the probabilities, by id. */
static int sample(lua_State *L) {
    luaL_checktype(L, SETTINGS, LUA_TTABLE);
    bool draws = !lua_isnoneornil(L, KEY);
    uint64_t key = (uint64_t)luaL_optinteger(L, KEY, 0);
    NppSampling sampling = {
        .temperature = setting(L, "temperature"),
        .top_k = (size_t)fmin(fmax(setting(L, "top_k"), 0), INT32_MAX),
        .top_p = setting(L, "top_p"),
        .min_p = setting(L, "min_p"),
        .typical_p = setting(L, "typical_p"),
        .epsilon_cutoff = setting(L, "epsilon_cutoff"),
        .eta_cutoff = setting(L, "eta_cutoff"),
    };

    luaL_Buffer scratch;
    size_t count = 0;
    NppCandidate *candidates = read_row(L, &scratch, &count);
    change(L, "biases", add_bias, candidates, count);
    change(L, "penalties", penalize, candidates, count);
    int32_t id = draws ? npp_candidates_draw(candidates, count, &sampling, key) : -1;
    count = draws ? 0 : npp_candidates_filter(candidates, count, &sampling);
    if (id >= 0) {
        lua_pushinteger(L, id);
    } else if (count == 0) {
        lua_pushnil(L);
    } else {
        lua_newtable(L);
        for (size_t i = 0; i < count; i++) {
            lua_pushnumber(L, candidates[i].value);
            lua_rawseti(L, -2, candidates[i].id);
        }
    }
    return 1;
}

void npp_bind_sampling(lua_State *L) {
    lua_pushcfunction(L, sample);
    lua_setfield(L, -2, "sample");
    lua_pushcfunction(L, best_tokens);
    lua_setfield(L, -2, "best_tokens");
}
