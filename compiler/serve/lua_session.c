// native.session: runs a lowered graph on this machine, through the runtime library.
#include "compiler/serve/lua_session.h"

#include "compiler/graph/lua_graph.h"
#include "compiler/passes/passes.h"
#include "runtime/base/file.h"

static const char HANDLE[] = "qlc.session";

Session *session_check(lua_State *lua) {
    return luaL_checkudata(lua, 1, HANDLE);
}

static Session *check_loaded(lua_State *lua) {
    Session *session = session_check(lua);
    luaL_argcheck(lua, session->program, 1, "nothing is loaded");
    return session;
}

// open(gpu)
static int open_session(lua_State *lua) {
    bool gpu = lua_toboolean(lua, 1);
    // The user value holds the graph that is loaded.
    *(Session *)lua_newuserdatauv(lua, sizeof(Session), 1) = (Session){.gpu = gpu};
    luaL_setmetatable(lua, HANDLE);
    return 1;
}

static int close_session(lua_State *lua) {
    session_close(session_check(lua));
    return 0;
}

// session:free_bytes()
static int free_bytes(lua_State *lua) {
    int64_t bytes = 0;
    Error error;
    bool ok = session_free_bytes(session_check(lua), &bytes, &error);
    lua_pushinteger(lua, bytes);
    return ok ? 1 : host_raise(lua, &error);
}

// session:add_source(name, path): a safetensors file, or a model's folder.
static int add_source(lua_State *lua) {
    const char *name = luaL_checkstring(lua, 2), *path = luaL_checkstring(lua, 3);
    TensorStore *store = sources_add(&session_check(lua)->sources, name);
    Error error;
    bool ok = (folder_exists(path) ? store_open_model : store_open_file)(store, path, &error);
    return ok ? 0 : host_raise(lua, &error);
}

static TensorStore *last_store(lua_State *lua) {
    const Sources *sources = &session_check(lua)->sources;
    luaL_argcheck(lua, sources->count, 1, "there is no source");
    return &sources->items[sources->count - 1].store;
}

// session:rename(stored, module): as store_rename, in the source that was added last.
static int rename_tensors(lua_State *lua) {
    store_rename(last_store(lua), luaL_checkstring(lua, 2), luaL_checkstring(lua, 3));
    return 0;
}

// session:check_tie(head, embeddings): as store_check_tie, likewise.
static int check_tie(lua_State *lua) {
    Error error;
    bool ok = store_check_tie(last_store(lua), luaL_checkstring(lua, 2), luaL_checkstring(lua, 3), &error);
    return ok ? 0 : host_raise(lua, &error);
}

// session:load(graph, paused): a program that is paused runs by `advance`.
static int load(lua_State *lua) {
    const Program *program = &graph_check(lua, 2)->program;
    Error error;
    bool ok = (lua_toboolean(lua, 3) ? session_begin : session_load)(session_check(lua), program, &error);
    lua_settop(lua, 2);
    lua_setiuservalue(lua, 1, 1);
    return ok ? 0 : host_raise(lua, &error);
}

// session:advance()
static int advance(lua_State *lua) {
    Error error;
    return session_advance(check_loaded(lua), &error) ? 0 : host_raise(lua, &error);
}

// session:reference(tokens_path): the bytes of the loss's reference table, filled by this program's adapters.
static int reference(lua_State *lua) {
    Session *session = check_loaded(lua);
    Tensor table;
    Bytes bytes = {0};
    Error error;
    bool ok = session_run(session, TRIGGER_ONCE, luaL_checkstring(lua, 2), (Range){0, SIZE_MAX},
                          &(Metrics){0}, &error) &&
              session_tensor(session, REFERENCE_TABLE, &table, &error) &&
              session_fetch(session, table, &bytes, &error);
    lua_pushlstring(lua, bytes.items, bytes.count);
    free(bytes.items);
    return ok ? 1 : host_raise(lua, &error);
}

static bool set_reference(Session *session, const char *bytes, size_t length, Error *error) {
    Tensor table;
    return session_tensor(session, REFERENCE_TABLE, &table, error) &&
           (length == table.rows * table.columns * sizeof(float) ||
            FAIL(error, "the reference is for other examples")) &&
           machine_upload(&session->machine, STREAM_COMPUTE, table, bytes, error);
}

// session:evaluate(tokens_path, reference or nil, first, end): a list of { name, value }, over those of the
// evaluation split's examples, counted from 0.
static int evaluate(lua_State *lua) {
    Session *session = check_loaded(lua);
    size_t length;
    const char *path = luaL_checkstring(lua, 2), *table = luaL_optlstring(lua, 3, NULL, &length);
    Range part = {(size_t)luaL_checkinteger(lua, 4), (size_t)luaL_checkinteger(lua, 5)};
    Metrics metrics = {0};
    Error error;
    if ((table && !set_reference(session, table, length, &error)) ||
        !session_run(session, TRIGGER_EVALUATION, path, part, &metrics, &error))
        return host_raise(lua, &error);
    lua_newtable(lua);
    for (int i = 0; i < metrics.count; i++) {
        lua_newtable(lua);
        lua_pushstring(lua, metrics.items[i].name);
        lua_setfield(lua, -2, "name");
        lua_pushnumber(lua, metrics.items[i].value);
        lua_setfield(lua, -2, "value");
        lua_rawseti(lua, -2, i + 1);
    }
    return 1;
}

// needs_reference(graph)
static int needs_reference(lua_State *lua) {
    lua_pushboolean(lua, program_has_trigger(&graph_check(lua, 1)->program, TRIGGER_ONCE));
    return 1;
}

int native_open_session(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"free_bytes", free_bytes},
        {"add_source", add_source},
        {"rename", rename_tensors},
        {"check_tie", check_tie},
        {"load", load},
        {"advance", advance},
        {"reference", reference},
        {"evaluate", evaluate},
        {"generate", session_generate},
        {"__close", close_session},
        {"__gc", close_session},
        {NULL, NULL},
    };
    static const luaL_Reg functions[] = {
        {"open", open_session}, {"needs_reference", needs_reference}, {NULL, NULL}};
    luaL_newmetatable(lua, HANDLE);
    luaL_setfuncs(lua, methods, 0);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -2, "__index");
    luaL_newlib(lua, functions);
    return 1;
}
