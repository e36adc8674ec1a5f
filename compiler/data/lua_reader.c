// native.reader: compiler/data/reader.h for Lua. A reader can be a to-be-closed variable.
#include "compiler/data/reader.h"
#include "compiler/frontend/host.h"

static const char READER[] = "data.reader";

static Reader *check_reader(lua_State *lua) {
    Reader **reader = luaL_checkudata(lua, 1, READER);
    luaL_argcheck(lua, *reader, 1, "the reader is closed");
    return *reader;
}

// reader:advance(): the next row's line, or nil at the end.
static int advance(lua_State *lua) {
    Reader *reader = check_reader(lua);
    bool found;
    Error error;
    if (!reader->advance(reader, &found, &error))
        return host_raise(lua, &error);
    if (found)
        lua_pushinteger(lua, reader->line);
    else
        lua_pushnil(lua);
    return 1;
}

// reader:decode(): the current row, as native.json gives an object.
static int decode(lua_State *lua) {
    Reader *reader = check_reader(lua);
    json_object *row;
    Error error;
    if (!reader->decode(reader, &row, &error))
        return host_raise(lua, &error);
    host_push_json(lua, row);
    json_object_put(row);
    return 1;
}

static int close_reader(lua_State *lua) {
    Reader **reader = luaL_checkudata(lua, 1, READER);
    if (*reader)
        (*reader)->close(*reader);
    *reader = NULL;
    return 0;
}

// open(path)
static int open_reader(lua_State *lua) {
    const char *path = luaL_checkstring(lua, 1);
    Reader **reader = lua_newuserdatauv(lua, sizeof *reader, 0);
    Error error;
    *reader = jsonl_open(path, &error);
    luaL_setmetatable(lua, READER);
    return *reader ? 1 : host_raise(lua, &error);
}

int native_open_reader(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"advance", advance},   {"decode", decode}, {"__close", close_reader},
        {"__gc", close_reader}, {NULL, NULL},
    };
    static const luaL_Reg functions[] = {{"open", open_reader}, {NULL, NULL}};
    luaL_newmetatable(lua, READER);
    luaL_setfuncs(lua, methods, 0);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -2, "__index");
    luaL_newlib(lua, functions);
    return 1;
}
