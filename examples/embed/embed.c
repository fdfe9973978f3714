/* A program that embeds npplua: it fine-tunes a model on a file, and follows the loss from C.
 *
 *     embed MODEL DATA OUTPUT_DIR */
#include <lauxlib.h>
#include <npp.h>
#include <signal.h>
#include <stdio.h>

static const char job[] =
    "local npp = require 'npp'\n"
    "local model, tokenizer = npp.load(MODEL, { quantize = 'int8' })\n"
    "model:add_lora { r = 8 }\n"
    "local data = npp.data.load(DATA, { tokenizer = tokenizer, max_length = 128 })\n"
    "local summary = npp.train {\n"
    "  model = model, data = data, output_dir = OUTPUT_DIR, max_steps = 20,\n"
    "  learning_rate = 1e-3, disable_tqdm = true,\n"
    "  callbacks = { { on_log = function(run, line) show(line.step, line.loss) end } },\n"
    "}\n"
    "return summary.steps\n";

static int show(lua_State *L) {
    printf("step %d: loss %.4f\n", (int)luaL_checkinteger(L, 1), luaL_checknumber(L, 2));
    return 0;
}

static void stop(int signal) {
    (void)signal;
    npp_stop();
}

int main(int argc, char **argv) {
    static const char *const names[] = {"MODEL", "DATA", "OUTPUT_DIR"};
    lua_State *L = argc == 4 ? npp_open() : NULL;
    if (!L) {
        (void)fputs("usage: embed MODEL DATA OUTPUT_DIR\n", stderr);
        return 2;
    }
    for (int i = 0; i < 3; i++) {
        lua_pushstring(L, argv[i + 1]);
        lua_setglobal(L, names[i]);
    }
    lua_register(L, "show", show);
    (void)signal(SIGINT, stop);

    const char *problem = npp_execute(L, job, "the job");
    if (problem) {
        (void)fprintf(stderr, "embed: %s\n", problem);
    } else {
        printf("npplua %s took %d steps\n", npp_version(), (int)lua_tointeger(L, -1));
    }
    lua_close(L);
    return problem != NULL;
}
