// Hands out runs of a cache's rows, the lowest that fit first.
#ifndef QLC_SERVE_CACHE_ROWS_H
#define QLC_SERVE_CACHE_ROWS_H

#include "runtime/base/memory.h"

enum { NO_ROWS = -1 };

typedef struct {
    int32_t start, length, users;
} Lease;

typedef struct {
    int64_t count;
    LIST(Lease) leases; // in order of start
} CacheRows;

// Gives the first row, or NO_ROWS. The run is free again once each of its users has released it.
int32_t cache_rows_take(CacheRows *rows, int32_t length, int32_t users);
void cache_rows_release(CacheRows *rows, int32_t start);

#endif
