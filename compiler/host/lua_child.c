// native.child: a shell command that reads lines and writes lines, as runtime/base/child.h runs it.
#include "compiler/host/host.h"
#include "runtime/base/child.h"

static const char CHILD[] = "host.child";

// start(command)
static int start(lua_State *lua) {
    char *const words[] = {"/bin/sh", "-c", "--", (char *)luaL_checkstring(lua, 1), NULL};
    Child *child = lua_newuserdatauv(lua, sizeof *child, 0);
    *child = (Child){0};
    luaL_setmetatable(lua, CHILD);
    Error error;
    return child_start(child, words, false, &error) ? 1 : host_raise(lua, &error);
}

// child:send(text)
static int send_text(lua_State *lua) {
    size_t length;
    const char *text = luaL_checklstring(lua, 2, &length);
    child_send(luaL_checkudata(lua, 1, CHILD), text, length);
    return 0;
}

// child:read(seconds, most_bytes): a line with its newline, "" if none came in time, or nil and what the
// program did instead.
static int read_line(lua_State *lua) {
    Bytes line = {0};
    Error error;
    bool ok = child_read(luaL_checkudata(lua, 1, CHILD), luaL_checknumber(lua, 2),
                         (size_t)luaL_checkinteger(lua, 3), &line, &error);
    if (ok) {
        lua_pushlstring(lua, line.items, line.count);
    } else {
        lua_pushnil(lua);
        lua_pushstring(lua, error.message);
    }
    free(line.items);
    return ok ? 1 : 2;
}

// child:stop([seconds]): that it has for ending by itself.
static int stop(lua_State *lua) {
    child_stop(luaL_checkudata(lua, 1, CHILD), luaL_optnumber(lua, 2, 0));
    return 0;
}

int native_open_child(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"send", send_text}, {"read", read_line}, {"stop", stop}, {"__gc", stop}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"start", start}, {NULL, NULL}};
    luaL_newmetatable(lua, CHILD);
    luaL_setfuncs(lua, methods, 0);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -2, "__index");
    luaL_newlib(lua, functions);
    return 1;
}
