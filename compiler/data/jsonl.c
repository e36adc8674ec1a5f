// The JSON Lines reader: UTF-8, an object a line. Lines end in LF, CRLF or CR.
// Byte-order marks and blank lines are passed over.
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "compiler/data/reader.h"
#include "runtime/base/memory.h"

enum { LINE_MAX_BYTES = 64 << 20 };

typedef struct {
    Reader reader;
    char *path;
    FILE *stream;
    Bytes text;    // the current line, without its end
    size_t indent; // bytes before its first significant one
    int64_t rows;  // lines so far that were not blank
} JsonLines;

// What a file that fails at its first row may be instead, by how that row starts.
static const struct {
    const char *start, *format;
} OTHER_FORMATS[] = {
    {"\xFF\xFE", "UTF-16 text"},
    {"\xFE\xFF", "UTF-16 text"},
    {"[", "a JSON array"},
    {"PAR1", "a Parquet file"},
    {"ARROW1", "an Arrow file"},
    {"\xFF\xFF\xFF\xFF", "an Arrow file"},
    {"\x1F\x8B", "a gzip archive"},
    {"PK\x03\x04", "a zip archive or a spreadsheet"},
    {"version https://git-lfs", "a Git LFS pointer"},
};

static const char *other_format(const JsonLines *file) {
    const char *start = file->text.items + file->indent;
    for (size_t i = 0; i < COUNT_OF(OTHER_FORMATS); i++)
        if (strncmp(start, OTHER_FORMATS[i].start, strlen(OTHER_FORMATS[i].start)) == 0)
            return OTHER_FORMATS[i].format;
    if (memchr(file->text.items, '\0', MIN(file->text.count, 2)))
        return "UTF-16 text or binary data";
    if (strcmp(start, "{") == 0)
        return "JSON spread over several lines";
    return *start == '{' ? NULL : "not JSON";
}

// Puts the place before the message, or replaces it when the whole file is of another format.
static bool fail_at_line(const JsonLines *file, Error *error) {
    const char *format = file->rows == 1 ? other_format(file) : NULL;
    if (format)
        error_set(error, "this is %s; data must be JSON Lines: UTF-8, with one {...} object a line", format);
    return FAIL_AT(error, "%s:%" PRId64, file->path, file->reader.line);
}

// Stops one byte past the limit. False at the end of the file.
static bool read_line(JsonLines *file) {
    Bytes *text = &file->text;
    text->count = 0;
    int byte;
    while ((byte = getc_unlocked(file->stream)) != EOF && byte != '\n' && byte != '\r' &&
           text->count <= LINE_MAX_BYTES) {
        if (text->count == text->capacity)
            LIST_RESERVE(*text, 1);
        text->items[text->count++] = (char)byte;
    }
    int next = byte == '\r' ? getc_unlocked(file->stream) : '\n';
    if (next != '\n')
        ungetc(next, file->stream);
    bytes_append(text, "", 0);
    file->reader.line++;
    file->indent = strncmp(text->items, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    file->indent += strspn(text->items + file->indent, " \t");
    return byte != EOF || text->count;
}

static bool advance(Reader *reader, bool *found, Error *error) {
    JsonLines *file = (JsonLines *)reader;
    do
        *found = read_line(file);
    while (*found && file->indent == file->text.count && file->text.count <= LINE_MAX_BYTES);
    file->rows += *found;
    if (ferror(file->stream))
        return FAIL(error, "%s: %s", file->path, strerror(errno));
    if (file->text.count <= LINE_MAX_BYTES)
        return true;
    error_set(error, "the line is longer than the limit of %d MiB", LINE_MAX_BYTES >> 20);
    return fail_at_line(file, error);
}

static bool decode(Reader *reader, json_object **row, Error *error) {
    JsonLines *file = (JsonLines *)reader;
    const Bytes *text = &file->text;
    if (!json_parse(text->items, text->count, row, error)) {
        if (text->count > 2 && strcmp(text->items + text->count - 2, "},") == 0)
            error_prepend(error, "the line ends with a comma");
        return fail_at_line(file, error);
    }
    if (json_object_is_type(*row, json_type_object))
        return true;
    error_set(error, "a row must be a {...} object; found a JSON %s",
              json_type_to_name(json_object_get_type(*row)));
    json_object_put(*row);
    *row = NULL;
    return fail_at_line(file, error);
}

static void close_file(Reader *reader) {
    JsonLines *file = (JsonLines *)reader;
    fclose(file->stream);
    free(file->text.items);
    free(file->path);
    free(file);
}

Reader *jsonl_open(const char *path, Error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        error_set(error, "%s: data must be a file, not a %s", path,
                  S_ISDIR(status.st_mode) ? "folder" : "pipe or device, because it is read twice");
        return NULL;
    }
    FILE *stream = fopen(path, "rb");
    if (!stream) {
        error_set(error, "%s: %s", path, strerror(errno));
        return NULL;
    }
    JsonLines *file = allocate(1, sizeof *file);
    *file =
        (JsonLines){.reader = {advance, decode, close_file, 0}, .path = text_copy(path), .stream = stream};
    return &file->reader;
}
