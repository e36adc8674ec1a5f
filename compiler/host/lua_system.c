// native.system: the terminal, hashing, and what this machine has.
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "compiler/host/host.h"
#include "runtime/base/hash.h"
#include "runtime/base/memory.h"
#include "runtime/base/version.h"

// print(text): to standard output, with control characters spelled out.
static int print(lua_State *lua) {
    size_t length;
    const char *text = luaL_checklstring(lua, 1, &length);
    print_inert(stdout, text, length);
    return 0;
}

// notify(message): a line on standard error.
static int notify_user(lua_State *lua) {
    const char *message = luaL_checkstring(lua, 1);
    if (strstr(message, "warning: ")) { // once, though advice opens a job again for each change that it tries
        luaL_getsubtable(lua, LUA_REGISTRYINDEX, "warnings");
        if (lua_getfield(lua, -1, message) != LUA_TNIL)
            return 0;
        lua_pushboolean(lua, true);
        lua_setfield(lua, -3, message);
    }
    error_print("qlc", message);
    return 0;
}

static char interruption[256];

static void report_interruption(int number) {
    (void)!write(STDERR_FILENO, interruption, strlen(interruption));
    signal(number, SIG_DFL);
    raise(number);
}

// notify_if_interrupted(message): the signal still ends the program, unless it was ignored, as under nohup.
static int notify_if_interrupted(lua_State *lua) {
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
    snprintf(interruption, sizeof interruption, "%sqlc: %s\n", isatty(STDERR_FILENO) ? "\n" : "",
             luaL_checkstring(lua, 1));
    for (size_t i = 0; i < sizeof SIGNALS / sizeof *SIGNALS; i++)
        if (signal(SIGNALS[i], report_interruption) == SIG_IGN)
            signal(SIGNALS[i], SIG_IGN);
    return 0;
}

// is_terminal(descriptor)
static int is_terminal(lua_State *lua) {
    lua_pushboolean(lua, isatty((int)luaL_checkinteger(lua, 1)));
    return 1;
}

// hash(text): 16 hexadecimal digits.
static int hash(lua_State *lua) {
    size_t length;
    const char *text = luaL_checklstring(lua, 1, &length);
    return host_push_hash(lua, hash_bytes(text, length, 0));
}

int native_open_system(lua_State *lua) {
    static const luaL_Reg functions[] = {
        {"print", print},
        {"notify", notify_user},
        {"notify_if_interrupted", notify_if_interrupted},
        {"is_terminal", is_terminal},
        {"hash", hash},
        {NULL, NULL},
    };
    luaL_newlib(lua, functions);
    lua_pushliteral(lua, QLC_VERSION);
    lua_setfield(lua, -2, "VERSION");
    return 1;
}
