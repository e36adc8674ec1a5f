// native.tensors: writes tensors to an open file a piece at a time, from a session's files or its program.
#include <errno.h>
#include <string.h>

#include "compiler/export/gguf/rows.h"
#include "compiler/graph/lua_graph.h"
#include "compiler/passes/passes.h"
#include "compiler/serve/lua_session.h"
#include "runtime/base/file.h"

enum { PIECE_BYTES = 1 << 24 };

static FILE *check_stream(lua_State *lua, int index) {
    return ((luaL_Stream *)luaL_checkudata(lua, index, LUA_FILEHANDLE))->f;
}

static Dtype check_dtype(lua_State *lua, int index) {
    static const char *const NAMES[] = {
        [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16", NULL};
    return luaL_checkoption(lua, index, NULL, NAMES);
}

static const TensorStore *check_store(lua_State *lua) {
    const char *name = luaL_checkstring(lua, 2);
    FOR_EACH (source, session_check(lua)->sources)
        if (strcmp(source->name, name) == 0)
            return &source->store;
    luaL_argerror(lua, 2, "no such source");
    return NULL;
}

static const StoredTensor *check_stored(lua_State *lua) {
    Error error;
    const StoredTensor *stored = store_named(check_store(lua), luaL_checkstring(lua, 3), &error);
    if (!stored)
        host_raise(lua, &error);
    return stored;
}

static bool put(FILE *stream, const void *data, int64_t bytes, Error *error) {
    return fwrite(data, 1, bytes, stream) == (size_t)bytes || FAIL(error, "%s", strerror(errno));
}

// files(session, source): the paths of its safetensors files, whose headers have been checked.
static int list_files(lua_State *lua) {
    const TensorStore *store = check_store(lua);
    lua_newtable(lua);
    FOR_EACH (file, store->files) {
        lua_pushstring(lua, file->path);
        lua_rawseti(lua, -2, file - store->files.items + 1);
    }
    return 1;
}

// read(session, source, name, factor): a float tensor's values times the factor, as the bytes of f32.
static int read_scaled(lua_State *lua) {
    const StoredTensor *stored = check_stored(lua);
    int64_t count = stored->rows * stored->columns;
    float factor = (float)luaL_checknumber(lua, 4),
          *values = lua_newuserdatauv(lua, count * sizeof *values, 0);
    const Tensor wanted = {.rows = stored->rows, .columns = stored->columns, .dtype = DTYPE_F32};
    Error error;
    if (!store_find(check_store(lua), stored->name, wanted, &error) ||
        !stored_read(stored, 0, count, DTYPE_F32, values, &error))
        return host_raise(lua, &error);
    for (int64_t i = 0; i < count; i++)
        values[i] *= factor;
    lua_pushlstring(lua, (const char *)values, count * sizeof *values);
    return 1;
}

// copy(session, source, name, file, dtype): a float tensor in that type, and any other as it is.
static int copy(lua_State *lua) {
    const StoredTensor *stored = check_stored(lua);
    FILE *stream = check_stream(lua, 4);
    Dtype dtype = dtype_is_float(stored->dtype) ? check_dtype(lua, 5) : DTYPE_U8;
    int64_t unit = dtype_bytes(dtype),
            total = dtype == DTYPE_U8 ? stored->bytes : stored->rows * stored->columns;
    char *piece = allocate(MIN(PIECE_BYTES, total * unit), 1);
    Error error;
    bool ok = true;
    for (int64_t done = 0; ok && done < total; done += PIECE_BYTES / unit) {
        int64_t count = MIN(PIECE_BYTES / unit, total - done);
        ok = stored_read(stored, done, count, dtype, piece, &error) &&
             put(stream, piece, count * unit, &error);
    }
    free(piece);
    return ok ? 0 : host_raise(lua, &error);
}

// `op` is copy or transpose.
static bool put_converted(Machine *cpu, Op op, Tensor x, Dtype dtype, FILE *stream, Error *error) {
    int64_t rows = op == OP_copy ? x.rows : x.columns, columns = op == OP_copy ? x.columns : x.rows;
    Tensor out = {allocate(rows * columns, dtype_bytes(dtype)), rows, columns, columns, dtype};
    bool ok =
        succeeded(cpu->backend->launch(cpu->device, STREAM_COMPUTE, op, &(Arguments){.operands = {x, out}}),
                  error) &&
        succeeded(cpu->backend->finish(cpu->device), error) &&
        put(stream, out.data, x.rows * x.columns * dtype_bytes(dtype), error);
    free(out.data);
    return ok;
}

// write(session, name, file, dtype, transposed, [block, blocks]): an f32 tensor of the program that is loaded
// on the CPU, or one of so many equal blocks of its rows, from 0.
static int write_bound(lua_State *lua) {
    Session *session = session_check(lua);
    luaL_argcheck(lua, session->program && !session->gpu, 1, "nothing is loaded on the CPU");
    FILE *stream = check_stream(lua, 3);
    Dtype dtype = check_dtype(lua, 4);
    bool transposed = lua_toboolean(lua, 5);
    Tensor whole;
    Error error;
    if (!session_tensor(session, luaL_checkstring(lua, 2), &whole, &error))
        return host_raise(lua, &error);
    int64_t block = luaL_optinteger(lua, 6, 0), blocks = luaL_optinteger(lua, 7, 1);
    luaL_argcheck(lua, block >= 0 && block < blocks && whole.rows % blocks == 0, 6, "no such block");
    whole.rows /= blocks;
    whole.data = (float *)whole.data + block * whole.rows * whole.stride;
    int64_t lines = transposed ? whole.columns : whole.rows;
    int64_t step =
        divide_up(PIECE_BYTES, (transposed ? whole.rows : whole.columns) * dtype_bytes(whole.dtype));
    for (int64_t first = 0; first < lines; first += step) {
        Tensor piece = whole;
        piece.data = (float *)whole.data + first * (transposed ? 1 : whole.stride);
        *(transposed ? &piece.columns : &piece.rows) = MIN(step, lines - first);
        if (!put_converted(&session->machine, transposed ? OP_transpose : OP_copy, piece, dtype, stream,
                           &error))
            return host_raise(lua, &error);
    }
    return 0;
}

static int64_t check_row_bytes(lua_State *lua, int type, int64_t columns) {
    int64_t bytes;
    Error error;
    if (!rows_measure(type, columns, &bytes, &error))
        host_raise(lua, &error);
    return bytes;
}

// row_bytes(type, columns): as rows_measure.
static int row_bytes(lua_State *lua) {
    lua_pushinteger(lua, check_row_bytes(lua, (int)luaL_checkinteger(lua, 1), luaL_checkinteger(lua, 2)));
    return 1;
}

static double number_field(lua_State *lua, int table, const char *key, double fallback) {
    lua_getfield(lua, table, key);
    double value = luaL_optnumber(lua, -1, fallback);
    lua_pop(lua, 1);
    return value;
}

static bool flag_field(lua_State *lua, int table, const char *key) {
    lua_getfield(lua, table, key);
    bool value = lua_toboolean(lua, -1);
    lua_pop(lua, 1);
    return value;
}

// The array stays on the stack.
static const int32_t *list_field(lua_State *lua, int table, const char *key) {
    size_t count;
    return lua_getfield(lua, table, key) == LUA_TNIL ? NULL
                                                     : host_push_integers(lua, lua_gettop(lua), &count);
}

// The values are those of `source`, or of `stored` if it has none. Rows that move are read all at once.
static bool put_encoded(const RowFormat *format, int64_t row_bytes, Tensor source, const StoredTensor *stored,
                        FILE *stream, Error *error) {
    int64_t columns = source.columns,
            step = MIN(source.rows, divide_up(PIECE_BYTES / sizeof(float), columns));
    int64_t held_rows = format->row_order ? source.rows : step;
    float *held = source.data ? NULL : allocate(held_rows * columns, sizeof *held);
    char *out = allocate(step, row_bytes);
    bool ok = true;
    source.data = held ? held : source.data;
    for (int64_t first = 0; ok && first < format->row_count; first += step) {
        int64_t count = MIN(step, format->row_count - first),
                held_first = held && !format->row_order ? first : 0;
        if (held && held_first == first)
            ok = stored_read(stored, first * columns, MIN(held_rows, source.rows - first) * columns,
                             DTYPE_F32, held, error);
        ok = ok && rows_encode(format, source, held_first, first, count, out, error) &&
             put(stream, out, count * row_bytes, error);
    }
    free(held);
    free(out);
    return ok;
}

// encode(session, source, name, file, how): a tensor as GGUF holds it. Without a source, it is the program's.
// `how` has its rows and columns, whether it is stored transposed or is a vector, and the other fields of a
// RowFormat. Each element of a vector counts as a row.
static int encode(lua_State *lua) {
    enum { SOURCE = 2, NAME, STREAM, HOW };
    int64_t rows = (int64_t)number_field(lua, HOW, "rows", 1);
    int64_t columns = (int64_t)number_field(lua, HOW, "columns", 1);
    Tensor whole = {.rows = rows, .columns = columns, .stride = columns, .dtype = DTYPE_F32};
    StoredTensor stored = {0};
    Error error;
    if (lua_toboolean(lua, SOURCE)) {
        stored = *check_stored(lua);
        stored.read_transposed = flag_field(lua, HOW, "transposed");
        Tensor wanted = stored.read_transposed ? (Tensor){NULL, columns, rows, rows, DTYPE_F32} : whole;
        if (!store_find(check_store(lua), stored.name, wanted, &error))
            return host_raise(lua, &error);
    } else if (!session_tensor(session_check(lua), luaL_checkstring(lua, NAME), &whole, &error))
        return host_raise(lua, &error);
    if (flag_field(lua, HOW, "is_vector"))
        whole = (Tensor){whole.data, rows * columns, 1, 1, whole.dtype};
    const RowFormat format = {
        .type = (int)number_field(lua, HOW, "type", 0),
        .row_count = (int64_t)number_field(lua, HOW, "row_count", 0),
        .row_order = list_field(lua, HOW, "row_order"),
        .column_order = list_field(lua, HOW, "column_order"),
        .is_log_rate = flag_field(lua, HOW, "is_log_rate"),
        .shift = (float)number_field(lua, HOW, "shift", 0),
        .scale = (float)number_field(lua, HOW, "scale", 1),
        .scaled_rows = (int64_t)number_field(lua, HOW, "scaled_rows", 0),
    };
    int64_t bytes = check_row_bytes(lua, format.type, whole.columns);
    bool ok = put_encoded(&format, bytes, whole, &stored, check_stream(lua, STREAM), &error);
    return ok ? 0 : host_raise(lua, &error);
}

// merged(graph): the rows and columns of each tensor that it merges, by name.
static int list_merged(lua_State *lua) {
    const Program *program = &graph_check(lua, 1)->program;
    lua_newtable(lua);
    FOR_EACH (binding, program->bindings)
        if (strcmp(binding->file, MERGED_FILE) == 0) {
            lua_newtable(lua);
            lua_pushinteger(lua, binding->view.rows);
            lua_rawseti(lua, -2, 1);
            lua_pushinteger(lua, binding->view.columns);
            lua_rawseti(lua, -2, 2);
            lua_setfield(lua, -2, binding->name);
        }
    return 1;
}

int native_open_tensors(lua_State *lua) {
    static const luaL_Reg functions[] = {
        {"files", list_files},   {"read", read_scaled},    {"copy", copy},     {"write", write_bound},
        {"merged", list_merged}, {"row_bytes", row_bytes}, {"encode", encode}, {NULL, NULL},
    };
    luaL_newlib(lua, functions);
    return 1;
}
