// native.tokenizer: tokenizer.h for Lua. A failure raises a problem.
#include "compiler/data/tokenizer/tokenizer.h"
#include "compiler/frontend/host.h"

static const char HANDLE_TYPE[] = "qlc.tokenizer";

typedef struct {
    Tokenizer *tokenizer;
    Encoder *encoder;
} Handle;

static Handle *check_handle(lua_State *lua) {
    return luaL_checkudata(lua, 1, HANDLE_TYPE);
}

static uint32_t check_id(lua_State *lua, int index) {
    lua_Integer id = luaL_checkinteger(lua, index);
    return id >= 0 && id < TOKENIZER_MAX_IDS ? id : NO_TOKEN;
}

static void set_item(lua_State *lua, int list, size_t position, uint32_t value) {
    lua_pushinteger(lua, value);
    lua_rawseti(lua, list, position + 1);
}

// tokenizer:encode(text, add_special_tokens): the lists ids, starts and ends.
static int encode(lua_State *lua) {
    size_t length;
    const char *text = luaL_checklstring(lua, 2, &length);
    const Tokens *tokens;
    Error error;
    if (!encoder_encode(check_handle(lua)->encoder, text, length, lua_toboolean(lua, 3), &tokens, &error))
        return host_raise(lua, &error);
    int ids = lua_gettop(lua) + 1, starts = ids + 1, ends = ids + 2;
    while (lua_gettop(lua) < ends)
        lua_createtable(lua, tokens->count, 0);
    for (size_t i = 0; i < tokens->count; i++) {
        set_item(lua, ids, i, tokens->items[i].id);
        set_item(lua, starts, i, tokens->items[i].start);
        set_item(lua, ends, i, tokens->items[i].end);
    }
    return 3;
}

// tokenizer:decode(ids): the text, special tokens included.
static int decode(lua_State *lua) {
    const Tokenizer *tokenizer = check_handle(lua)->tokenizer;
    luaL_checktype(lua, 2, LUA_TTABLE);
    size_t count = lua_rawlen(lua, 2);
    uint32_t *ids = lua_newuserdatauv(lua, count * sizeof *ids, 0);
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(lua, 2, i + 1);
        ids[i] = check_id(lua, -1);
        lua_pop(lua, 1);
    }
    Bytes text = {0};
    Error error;
    bool ok = tokenizer_decode(tokenizer, ids, count, &text, &error);
    lua_pushlstring(lua, text.items, text.count);
    free(text.items);
    return ok ? 1 : host_raise(lua, &error);
}

// tokenizer:id(token_text): the id, or nil.
static int id_of_token(lua_State *lua) {
    size_t length;
    const char *text = luaL_checklstring(lua, 2, &length);
    uint32_t id = tokenizer_id(check_handle(lua)->tokenizer, text, length);
    id == NO_TOKEN ? lua_pushnil(lua) : lua_pushinteger(lua, id);
    return 1;
}

// tokenizer:token(id): the text as the vocabulary spells it, or nil.
static int token_of_id(lua_State *lua) {
    size_t length;
    const char *text = tokenizer_token(check_handle(lua)->tokenizer, check_id(lua, 2), &length);
    text ? (void)lua_pushlstring(lua, text, length) : lua_pushnil(lua);
    return 1;
}

static int size(lua_State *lua) {
    lua_pushinteger(lua, tokenizer_size(check_handle(lua)->tokenizer));
    return 1;
}

static int is_special(lua_State *lua) {
    lua_pushboolean(lua, tokenizer_is_special(check_handle(lua)->tokenizer, check_id(lua, 2)));
    return 1;
}

static int collect(lua_State *lua) {
    Handle *handle = check_handle(lua);
    encoder_destroy(handle->encoder);
    tokenizer_close(handle->tokenizer);
    return 0;
}

// open(path_to_tokenizer_json)
static int open_file(lua_State *lua) {
    const char *path = luaL_checkstring(lua, 1);
    Handle *handle = lua_newuserdatauv(lua, sizeof *handle, 0);
    Error error;
    if (!tokenizer_open(path, &handle->tokenizer, &error))
        return host_raise(lua, &error);
    handle->encoder = encoder_create(handle->tokenizer);
    luaL_setmetatable(lua, HANDLE_TYPE);
    return 1;
}

int native_open_tokenizer(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"encode", encode}, {"decode", decode},         {"id", id_of_token}, {"token", token_of_id},
        {"size", size},     {"is_special", is_special}, {NULL, NULL},
    };
    static const luaL_Reg functions[] = {{"open", open_file}, {NULL, NULL}};
    luaL_newmetatable(lua, HANDLE_TYPE);
    luaL_newlib(lua, methods);
    lua_setfield(lua, -2, "__index");
    lua_pushcfunction(lua, collect);
    lua_setfield(lua, -2, "__gc");
    luaL_newlib(lua, functions);
    return 1;
}
