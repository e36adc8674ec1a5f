// native.files: runtime/base/file.h for Lua. A failure raises a problem that names the path.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>

#include "compiler/host/host.h"
#include "runtime/base/file.h"
#include "runtime/format/checksums.h"
#include "runtime/format/plan.h"

static int exists(lua_State *lua) {
    lua_pushboolean(lua, file_exists(luaL_checkstring(lua, 1)));
    return 1;
}

static int is_folder(lua_State *lua) {
    lua_pushboolean(lua, folder_exists(luaL_checkstring(lua, 1)));
    return 1;
}

// read(path, limit_bytes)
static int read_whole(lua_State *lua) {
    Bytes contents = {0};
    Error error;
    bool ok = file_read(luaL_checkstring(lua, 1), (size_t)luaL_checkinteger(lua, 2), &contents, &error);
    if (ok)
        lua_pushlstring(lua, contents.items, contents.count);
    free(contents.items);
    return ok ? 1 : host_raise(lua, &error);
}

// write(path, contents)
static int write_whole(lua_State *lua) {
    size_t length;
    const char *contents = luaL_checklstring(lua, 2, &length);
    Error error;
    return file_write(luaL_checkstring(lua, 1), contents, length, &error) ? 0 : host_raise(lua, &error);
}

static int create_folder(lua_State *lua) {
    Error error;
    return folder_create(luaL_checkstring(lua, 1), &error) ? 0 : host_raise(lua, &error);
}

// list(folder): the names in it, in the order of their bytes; none if it cannot be read.
static int list(lua_State *lua) {
    struct dirent **entries = NULL;
    int count = scandir(luaL_checkstring(lua, 1), &entries, NULL, alphasort);
    lua_newtable(lua);
    for (int i = 0; i < count; i++) {
        if (strcmp(entries[i]->d_name, ".") != 0 && strcmp(entries[i]->d_name, "..") != 0) {
            lua_pushstring(lua, entries[i]->d_name);
            lua_rawseti(lua, -2, (lua_Integer)lua_rawlen(lua, -2) + 1);
        }
        free(entries[i]);
    }
    free(entries);
    return 1;
}

// matches(pattern, name): as a shell has it, so a wildcard passes over hidden names.
static int matches(lua_State *lua) {
    lua_pushboolean(lua, fnmatch(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2), FNM_PERIOD) == 0);
    return 1;
}

// status(path): a regular file's bytes and the nanosecond of its last change, or nothing.
static int file_status(lua_State *lua) {
    struct stat status;
    if (stat(luaL_checkstring(lua, 1), &status) != 0 || !S_ISREG(status.st_mode))
        return 0;
    lua_pushinteger(lua, status.st_size);
    lua_pushinteger(lua, status.st_ctim.tv_sec * 1000000000 + status.st_ctim.tv_nsec);
    return 2;
}

static int touch(lua_State *lua) {
    return luaL_fileresult(lua, utime(luaL_checkstring(lua, 1), NULL) == 0, NULL);
}

// make_private(path, create): leaves others no access, from the start if it creates the file.
static int make_private(lua_State *lua) {
    const char *path = luaL_checkstring(lua, 1);
    if (lua_toboolean(lua, 2)) {
        int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
        return luaL_fileresult(lua, descriptor >= 0 && close(descriptor) == 0, path);
    }
    struct stat status;
    bool ok =
        stat(path, &status) == 0 && (!(status.st_mode & 077) || chmod(path, status.st_mode & S_IRWXU) == 0);
    return luaL_fileresult(lua, ok, path);
}

// hash(path): of the contents, in 16 hexadecimal digits.
static int hash_contents(lua_State *lua) {
    uint64_t hash;
    Error error;
    bool ok = file_hash(luaL_checkstring(lua, 1), &hash, &error);
    return ok ? host_push_hash(lua, hash) : host_raise(lua, &error);
}

// damage(folder, last_file): why the folder does not match its checksums.txt, or nothing.
static int damage(lua_State *lua) {
    Error error;
    if (checksums_verify(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2), &error))
        return 0;
    lua_pushstring(lua, error.message);
    return 1;
}

// unique_folder(prefix): makes a folder whose name is the prefix and six more characters.
static int unique_folder(lua_State *lua) {
    const char *prefix = luaL_checkstring(lua, 1);
    char *path = text_format("%sXXXXXX", prefix);
    if (mkdtemp(path))
        return host_push_owned(lua, path);
    Error error;
    error_set(&error, "%s: %s", path, strerror(errno));
    free(path);
    return host_raise(lua, &error);
}

static int remove_tree(lua_State *lua) {
    Error error;
    return tree_remove(luaL_checkstring(lua, 1), &error) ? 0 : host_raise(lua, &error);
}

// sync(file): true once all that was written to an open file is on the disk, or nil and the cause.
static int sync_file(lua_State *lua) {
    FILE *stream = ((luaL_Stream *)luaL_checkudata(lua, 1, LUA_FILEHANDLE))->f;
    return luaL_fileresult(lua, fflush(stream) == 0 && fsync(fileno(stream)) == 0, NULL);
}

// truncate(file, bytes): of an open one; it gives what `sync` does.
static int truncate_file(lua_State *lua) {
    FILE *stream = ((luaL_Stream *)luaL_checkudata(lua, 1, LUA_FILEHANDLE))->f;
    off_t bytes = luaL_checkinteger(lua, 2);
    return luaL_fileresult(lua, fflush(stream) == 0 && ftruncate(fileno(stream), bytes) == 0, NULL);
}

static int folder(lua_State *lua) {
    return host_push_owned(lua, path_folder(luaL_checkstring(lua, 1)));
}

static int join(lua_State *lua) {
    return host_push_owned(lua, path_join(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2)));
}

static int absolute(lua_State *lua) {
    return host_push_owned(lua, path_absolute(luaL_checkstring(lua, 1)));
}

// relative(path, from_folder)
static int relative(lua_State *lua) {
    return host_push_owned(lua, path_relative(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2)));
}

// is_outside(path, folder)
static int is_outside(lua_State *lua) {
    lua_pushboolean(lua, path_is_outside(luaL_checkstring(lua, 1), luaL_checkstring(lua, 2)));
    return 1;
}

static int is_plan(lua_State *lua) {
    lua_pushboolean(lua, plan_has_signature(luaL_checkstring(lua, 1)));
    return 1;
}

int native_open_files(lua_State *lua) {
    static const luaL_Reg functions[] = {
        {"exists", exists},
        {"is_folder", is_folder},
        {"read", read_whole},
        {"write", write_whole},
        {"create_folder", create_folder},
        {"list", list},
        {"matches", matches},
        {"status", file_status},
        {"touch", touch},
        {"make_private", make_private},
        {"hash", hash_contents},
        {"damage", damage},
        {"unique_folder", unique_folder},
        {"remove_tree", remove_tree},
        {"sync", sync_file},
        {"truncate", truncate_file},
        {"folder", folder},
        {"join", join},
        {"absolute", absolute},
        {"relative", relative},
        {"is_outside", is_outside},
        {"is_plan", is_plan},
        {NULL, NULL},
    };
    luaL_newlib(lua, functions);
    return 1;
}
