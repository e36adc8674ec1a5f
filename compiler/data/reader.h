// Data files as streams of rows. A reader holds one row at a time, whatever the file's size.
#ifndef QLC_DATA_READER_H
#define QLC_DATA_READER_H

#include "runtime/base/json.h"

// Each format's reader starts with this. Every message names the file, and the line where there is one.
typedef struct Reader Reader;
struct Reader {
    // Moves to the next row without decoding it. *found is false at the end of the file.
    bool (*advance)(Reader *reader, bool *found, Error *error);
    // The current row, an object of columns that the caller releases.
    bool (*decode)(Reader *reader, json_object **row, Error *error);
    void (*close)(Reader *reader);
    int64_t line; // where the current row starts, from 1
};

Reader *jsonl_open(const char *path, Error *error);

#endif
