// native.tokens: the token file for Lua, and the seeded choices that decide what goes into it.
#include <string.h>
#include <sys/stat.h>
#include <zstd.h>

#include "compiler/host/host.h"
#include "runtime/base/hash.h"
#include "runtime/format/tokens.h"

static const char WRITER[] = "data.tokens";

// A file, and the form that a loss declares for its examples. The form is its user value, and owns the names.
typedef struct {
    TokensWriter *file;
    ExampleSegment segments[TREE_MAX_SEGMENTS];
    FieldValues fields[EXAMPLE_MAX_FIELDS];
    int32_t segment_count, field_count;
    LIST(bool) has_id;
} Writer;

static Writer *check_writer(lua_State *lua) {
    Writer *writer = luaL_checkudata(lua, 1, WRITER);
    luaL_argcheck(lua, writer->file, 1, "the writer is closed");
    return writer;
}

static void check_lengths(lua_State *lua, Writer *writer, size_t length) {
    size_t count = 1, total = 0;
    const int32_t *lengths =
        lua_isnil(lua, 4) ? &(int32_t){(int32_t)length} : host_push_integers(lua, 4, &count);
    luaL_argcheck(lua, count == (size_t)writer->segment_count, 4,
                  "expected a length for each of the loss's segments");
    for (size_t i = 0; i < count; i++)
        total += writer->segments[i].length = lengths[i];
    luaL_argcheck(lua, total == length, 4, "the lengths do not add up to the ids'");
}

// Leaves the values on the stack.
static void *push_values(lua_State *lua, Field field, size_t length) {
    size_t bytes = field_bytes(field, (int32_t)length), count = bytes / dtype_bytes(field.dtype);
    luaL_checkstack(lua, 3, NULL);
    if (!lua_istable(lua, 5) || lua_getfield(lua, 5, field.name) != LUA_TTABLE ||
        lua_rawlen(lua, -1) != count)
        luaL_error(lua, "the field %s needs a list of %d numbers", field.name, (int)count);
    if (field.dtype == DTYPE_I32)
        return host_push_integers(lua, lua_gettop(lua), &count);
    float *values = lua_newuserdatauv(lua, bytes, 0);
    for (size_t i = 0; i < count; i++, lua_pop(lua, 1)) {
        lua_rawgeti(lua, -2, (lua_Integer)i + 1);
        values[i] = (float)luaL_checknumber(lua, -1);
    }
    return values;
}

// writer:append(ids, labels, [lengths], [fields], [note]): the ids and labels are as `pack` gives them. One
// segment needs no length. `fields` has a list of numbers by name, row after row.
static int append(lua_State *lua) {
    Writer *writer = check_writer(lua);
    size_t bytes, label_bytes, note_bytes;
    lua_settop(lua, 6);
    const char *note = luaL_optlstring(lua, 6, "", &note_bytes);
    Example example = {writer->segments,
                       writer->segment_count,
                       (const void *)luaL_checklstring(lua, 2, &bytes),
                       (const void *)luaL_checklstring(lua, 3, &label_bytes),
                       writer->fields,
                       writer->field_count,
                       .note = note,
                       .note_bytes = (int32_t)MIN(note_bytes, INT32_MAX)};
    luaL_argcheck(lua, label_bytes == bytes, 3, "expected a label for each id");
    check_lengths(lua, writer, bytes / sizeof(int32_t));
    for (int32_t i = 0; i < writer->field_count; i++)
        writer->fields[i].values = push_values(lua, writer->fields[i].field, bytes / sizeof(int32_t));
    const int32_t *ids = (const void *)lua_tostring(lua, 2);
    for (size_t i = 0; i < bytes / sizeof *ids; i++) {
        luaL_argcheck(lua, ids[i] >= 0, 2, "an id is negative");
        while (writer->has_id.count <= (size_t)ids[i])
            LIST_PUSH(writer->has_id, false);
        writer->has_id.items[ids[i]] = true;
    }
    Error error;
    return tokens_append(writer->file, &example, &error) ? 0 : host_raise(lua, &error);
}

// writer:ids(): those that its examples hold, rising.
static int list_ids(lua_State *lua) {
    const Writer *writer = check_writer(lua);
    lua_newtable(lua);
    for (lua_Integer id = 0, count = 0; (size_t)id < writer->has_id.count; id++)
        if (writer->has_id.items[id]) {
            lua_pushinteger(lua, id);
            lua_rawseti(lua, -2, ++count);
        }
    return 1;
}

// writer:finish(train, eval): each lists examples, numbered from 0. Gives the hash in 16 hexadecimal digits.
static int finish(lua_State *lua) {
    const uint32_t *splits[SPLIT_COUNT];
    size_t split_sizes[SPLIT_COUNT];
    for (int split = 0; split < SPLIT_COUNT; split++)
        splits[split] = host_push_integers(lua, 2 + split, &split_sizes[split]);
    uint64_t hash;
    Error error;
    if (!tokens_finish(check_writer(lua)->file, splits, split_sizes, &hash, &error))
        return host_raise(lua, &error);
    return host_push_hash(lua, hash);
}

static int close_writer(lua_State *lua) {
    Writer *writer = luaL_checkudata(lua, 1, WRITER);
    tokens_writer_free(writer->file);
    free(writer->has_id.items);
    *writer = (Writer){0};
    return 0;
}

// These read a key of the table on top of the stack.
static int32_t integer_at(lua_State *lua, const char *key, int32_t absent) {
    lua_getfield(lua, -1, key);
    int32_t value = (int32_t)luaL_optinteger(lua, -1, absent);
    lua_pop(lua, 1);
    return value;
}

static const char *text_at(lua_State *lua, const char *key) {
    const char *text = lua_getfield(lua, -1, key) == LUA_TSTRING ? lua_tostring(lua, -1) : "";
    lua_pop(lua, 1);
    return text;
}

// Gives `count` if it is none of them.
static int name_at(lua_State *lua, const char *key, const char *const *names, int count) {
    int index = 0;
    while (index < count && strcmp(names[index], text_at(lua, key)) != 0)
        index++;
    return index;
}

// Pushes a list of the form, and gives its length.
static int32_t push_list(lua_State *lua, const char *key, size_t most) {
    size_t count = lua_getfield(lua, 2, key) == LUA_TTABLE ? lua_rawlen(lua, -1) : 0;
    if (count > most)
        luaL_error(lua, "a loss may declare at most %d %s", (int)most, key);
    return (int32_t)count;
}

static void read_form(lua_State *lua, Writer *writer) {
    writer->segment_count = push_list(lua, "segments", TREE_MAX_SEGMENTS);
    for (int32_t i = 0; i < writer->segment_count; i++, lua_pop(lua, 1)) {
        lua_rawgeti(lua, -1, i + 1);
        writer->segments[i] =
            (ExampleSegment){integer_at(lua, "parent", 0) - 1, .group = integer_at(lua, "group", 0)};
    }
    writer->field_count = push_list(lua, "fields", EXAMPLE_MAX_FIELDS);
    for (int32_t i = 0; i < writer->field_count; i++, lua_pop(lua, 1)) {
        lua_rawgeti(lua, -1, i + 1);
        Field field = {text_at(lua, "name"), (Dtype)name_at(lua, "dtype", DTYPE_NAMES, DTYPE_COUNT),
                       name_at(lua, "count", COUNT_NAMES, PACKING_COUNTS), integer_at(lua, "columns", 0)};
        luaL_argcheck(lua, field_is_storable(field), 2,
                      "a field is f32 or i32, for each example, token or target");
        writer->fields[i].field = field;
    }
    lua_pop(lua, 2);
}

// The permissions of those who may not read all the files of a list.
static mode_t withheld_by(lua_State *lua, int paths) {
    mode_t withheld = 0;
    for (lua_Integer i = 1; lua_istable(lua, paths) && i <= luaL_len(lua, paths); i++) {
        struct stat status;
        lua_rawgeti(lua, paths, i);
        if (stat(luaL_checkstring(lua, -1), &status) == 0)
            withheld |= (status.st_mode & S_IRGRP ? 0 : S_IRWXG) | (status.st_mode & S_IROTH ? 0 : S_IRWXO);
        lua_pop(lua, 1);
    }
    return withheld;
}

// create(path or nil, loss, data files): a writer of the examples that the loss declares. Closing it
// unfinished leaves no file. Tokens spell out the data, so they are as private as those files.
static int create(lua_State *lua) {
    const char *path = luaL_optstring(lua, 1, NULL);
    luaL_checktype(lua, 2, LUA_TTABLE);
    mode_t withheld = withheld_by(lua, 3);
    Writer *writer = lua_newuserdatauv(lua, sizeof *writer, 1);
    *writer = (Writer){0};
    read_form(lua, writer);
    lua_pushvalue(lua, 2);
    lua_setiuservalue(lua, -2, 1);
    Error error;
    mode_t usual = umask(ACCESSPERMS);
    umask(usual | withheld);
    writer->file = tokens_create(path, &error);
    umask(usual);
    luaL_setmetatable(lua, WRITER);
    return writer->file ? 1 : host_raise(lua, &error);
}

// read_hash(path): verifies a token file, and gives what `finish` gave.
static int read_hash(lua_State *lua) {
    Error error;
    Tokens *tokens = tokens_open(luaL_checkstring(lua, 1), &error);
    if (!tokens)
        return host_raise(lua, &error);
    uint64_t hash = tokens_hash(tokens);
    tokens_close(tokens);
    return host_push_hash(lua, hash);
}

static json_object *integer_list(const int32_t *items, int32_t count) {
    json_object *list = json_object_new_array_ext(count);
    for (int32_t i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int(items[i]));
    return list;
}

// Those that have a row for each example.
static json_object *own_fields(const Example *example) {
    json_object *fields = json_object_new_object();
    for (const FieldValues *own = example->fields; own < example->fields + example->field_count; own++) {
        if (own->field.count != COUNT_EXAMPLES)
            continue;
        json_object *list = json_object_new_array();
        for (int32_t i = 0; i < own->field.columns; i++)
            json_object_array_add(list, own->field.dtype == DTYPE_I32
                                            ? json_object_new_int(((const int32_t *)own->values)[i])
                                            : json_object_new_double(((const float *)own->values)[i]));
        json_object_object_add(fields, own->field.name, list);
    }
    return fields;
}

static void push_example(lua_State *lua, const Example *example, int32_t length) {
    int32_t lengths[example->segment_count];
    for (int32_t i = 0; i < example->segment_count; i++)
        lengths[i] = example->segments[i].length;
    json_object *fields = json_object_new_object();
    json_object_object_add(fields, "ids", integer_list(example->ids, length));
    json_object_object_add(fields, "labels", integer_list(example->labels, length));
    json_object_object_add(fields, "segments", integer_list(lengths, example->segment_count));
    json_object_object_add(fields, "fields", own_fields(example));
    if (example->note_bytes)
        json_object_object_add(fields, "note",
                               json_object_new_string_len(example->note, example->note_bytes));
    host_push_json(lua, fields);
    json_object_put(fields);
}

static void push_split_size(lua_State *lua, const Tokens *tokens, Split split) {
    enum { EXAMPLES, ALL_EXAMPLES, TOKENS, TARGETS, LONGEST, KINDS };
    static const char *const NAMES[KINDS] = {"examples", "all_examples", "tokens", "targets", "longest"};
    size_t totals[KINDS] = {tokens_count(tokens, split),
                            tokens_count(tokens, SPLIT_TRAIN) + tokens_count(tokens, SPLIT_EVAL)};
    for (size_t i = 0; i < totals[EXAMPLES]; i++) {
        ExampleSize size = tokens_size(tokens, split, i);
        totals[TOKENS] += size.length;
        totals[TARGETS] += size.targets;
        totals[LONGEST] = MAX(totals[LONGEST], (size_t)size.length);
    }
    lua_newtable(lua);
    for (int kind = 0; kind < KINDS; kind++) {
        lua_pushinteger(lua, (lua_Integer)totals[kind]);
        lua_setfield(lua, -2, NAMES[kind]);
    }
}

// read(path, split, limit): the split's first examples, and its size.
static int read_split(lua_State *lua) {
    static const char *const SPLITS[] = {"train", "eval", NULL};
    Split split = luaL_checkoption(lua, 2, NULL, SPLITS);
    size_t limit = (size_t)luaL_checkinteger(lua, 3);
    Error error;
    Tokens *tokens = tokens_open(luaL_checkstring(lua, 1), &error);
    bool ok = tokens;
    lua_newtable(lua);
    for (size_t i = 0; ok && i < MIN(limit, tokens_count(tokens, split)); i++) {
        Example example;
        if ((ok = tokens_read(tokens, split, i, &example, &error))) {
            push_example(lua, &example, tokens_size(tokens, split, i).length);
            lua_rawseti(lua, -2, (lua_Integer)i + 1);
        }
    }
    if (ok)
        push_split_size(lua, tokens, split);
    tokens_close(tokens);
    return ok ? 2 : host_raise(lua, &error);
}

// shuffle(list, seed): permutes a list of integers in place.
static int shuffle_list(lua_State *lua) {
    uint64_t seed = (uint64_t)luaL_checkinteger(lua, 2);
    size_t count;
    uint32_t *items = host_push_integers(lua, 1, &count);
    shuffle(items, count, seed);
    for (size_t i = 0; i < count; i++) {
        lua_pushinteger(lua, items[i]);
        lua_rawseti(lua, 1, (lua_Integer)i + 1);
    }
    return 0;
}

// random_ids(seed, example, length, vocabulary_size)
static int random_ids(lua_State *lua) {
    uint64_t seed = hash_combine((uint64_t)luaL_checkinteger(lua, 1), (uint64_t)luaL_checkinteger(lua, 2));
    lua_Integer length = luaL_checkinteger(lua, 3), vocabulary_size = luaL_checkinteger(lua, 4);
    luaL_argcheck(lua, vocabulary_size > 0, 4, "the vocabulary is empty");
    lua_newtable(lua);
    for (lua_Integer i = 1; i <= length; i++) {
        lua_pushinteger(lua, (lua_Integer)(hash_combine(seed, (uint64_t)i) % (uint64_t)vocabulary_size));
        lua_rawseti(lua, -2, i);
    }
    return 1;
}

// pack(list): its integers as a string, of 32 bits each.
static int pack(lua_State *lua) {
    size_t count;
    const char *items = host_push_integers(lua, 1, &count);
    lua_pushlstring(lua, items, count * sizeof(int32_t));
    return 1;
}

static int unpack(lua_State *lua) {
    size_t bytes;
    const int32_t *items = (const void *)luaL_checklstring(lua, 1, &bytes);
    lua_createtable(lua, (int)(bytes / sizeof *items), 0);
    for (size_t i = 0; i < bytes / sizeof *items; i++) {
        lua_pushinteger(lua, items[i]);
        lua_rawseti(lua, -2, (lua_Integer)i + 1);
    }
    return 1;
}

// prompt_length(packed_labels): the tokens before the last run of targets.
static int measure_prompt(lua_State *lua) {
    size_t bytes;
    const int32_t *labels = (const void *)luaL_checklstring(lua, 1, &bytes);
    lua_pushinteger(lua, prompt_length(labels, (int32_t)(bytes / sizeof *labels)));
    return 1;
}

// count_targets(packed_labels): nothing predicts the first token, so it is never one.
static int count_targets(lua_State *lua) {
    size_t bytes;
    const int32_t *labels = (const void *)luaL_checklstring(lua, 1, &bytes);
    lua_Integer targets = 0;
    for (size_t i = 1; i < bytes / sizeof *labels; i++)
        targets += labels[i] != LABEL_IGNORED;
    lua_pushinteger(lua, targets);
    return 1;
}

static int push_coded(luaL_Buffer *buffer, size_t result) {
    if (ZSTD_isError(result))
        return luaL_error(buffer->L, "%s", ZSTD_getErrorName(result));
    luaL_pushresultsize(buffer, result);
    return 1;
}

static int compress(lua_State *lua) {
    size_t length;
    const char *plain = luaL_checklstring(lua, 1, &length);
    luaL_Buffer buffer;
    size_t room = ZSTD_compressBound(length);
    return push_coded(&buffer, ZSTD_compress(luaL_buffinitsize(lua, &buffer, room), room, plain, length, 1));
}

// expand(text): undoes `compress`.
static int expand(lua_State *lua) {
    size_t length;
    const char *stored = luaL_checklstring(lua, 1, &length);
    luaL_Buffer buffer;
    size_t room = ZSTD_getFrameContentSize(stored, length);
    return push_coded(&buffer, ZSTD_decompress(luaL_buffinitsize(lua, &buffer, room), room, stored, length));
}

int native_open_tokens(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"append", append},        {"finish", finish},     {"ids", list_ids},
        {"__close", close_writer}, {"__gc", close_writer}, {NULL, NULL},
    };
    static const luaL_Reg functions[] = {
        {"create", create},
        {"read_hash", read_hash},
        {"read", read_split},
        {"shuffle", shuffle_list},
        {"random_ids", random_ids},
        {"pack", pack},
        {"unpack", unpack},
        {"count_targets", count_targets},
        {"prompt_length", measure_prompt},
        {"compress", compress},
        {"expand", expand},
        {NULL, NULL},
    };
    luaL_newmetatable(lua, WRITER);
    luaL_setfuncs(lua, methods, 0);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -2, "__index");
    luaL_newlib(lua, functions);
    lua_pushinteger(lua, LABEL_IGNORED);
    lua_setfield(lua, -2, "IGNORED");
    return 1;
}
