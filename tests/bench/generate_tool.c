// Runs a Lua script inside qlc's own Lua state, with probes into a session: generate_tool SCRIPT
// [ARGUMENT...]
#include "compiler/serve/lua_session.h"
#include "runtime/base/clock.h"
#include "runtime/exec/profile_report.h"

static const Backend *original;
static Backend watched;
static double waited_s;
static Profile profile;

static const char *timed_wait(Device *device, Event *event) {
    double started_s = clock_seconds();
    const char *failure = original->host_wait(device, event);
    waited_s += clock_seconds() - started_s;
    return failure;
}

// clocks(session): the time, and how much of it the host has spent waiting for the device.
static int clocks(lua_State *lua) {
    Machine *machine = &session_check(lua)->machine;
    if (machine->backend != &watched) {
        watched = *(original = machine->backend);
        watched.host_wait = timed_wait;
        machine->backend = &watched;
    }
    lua_pushnumber(lua, clock_seconds());
    lua_pushnumber(lua, waited_s);
    return 2;
}

// begin_profile(session)
static int begin_profile(lua_State *lua) {
    Session *session = session_check(lua);
    Error error;
    session->interpreter.profile = &profile;
    return profile_begin(&profile, &session->machine, &error) ? 0 : host_raise(lua, &error);
}

// print_profile(session, flops_per_s, bytes_per_s): of what was issued since it began, to standard error.
static int print_profile(lua_State *lua) {
    Session *session = session_check(lua);
    Error error;
    session->interpreter.profile = NULL;
    if (!cluster_complete(&session->alone, NULL, &error) || !profile_end(&profile, &error))
        return host_raise(lua, &error);
    profile_print(&profile, session->program, (Rates){luaL_checknumber(lua, 2), luaL_checknumber(lua, 3)},
                  stderr);
    profile_free(&profile);
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 2)
        return EXIT_USAGE;
    lua_State *lua = host_open();
    lua_register(lua, "clocks", clocks);
    lua_register(lua, "begin_profile", begin_profile);
    lua_register(lua, "print_profile", print_profile);
    int status = luaL_loadfile(lua, argv[1]);
    for (int i = 2; status == LUA_OK && i < argc; i++)
        lua_pushstring(lua, argv[i]);
    status = status == LUA_OK ? lua_pcall(lua, argc - 2, 0, 0) : status;
    if (status != LUA_OK)
        fprintf(stderr, "generate_tool: %s\n", luaL_tolstring(lua, -1, NULL));
    lua_close(lua);
    return status == LUA_OK ? EXIT_DONE : EXIT_FAILED;
}
