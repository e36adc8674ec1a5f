#include "runtime/serve/cache_rows.h"

#include <string.h>

int32_t cache_rows_take(CacheRows *rows, int32_t length, int32_t users) {
    size_t index = 0;
    int32_t start = 0;
    for (; index < rows->leases.count && rows->leases.items[index].start - start < length; index++)
        start = rows->leases.items[index].start + rows->leases.items[index].length;
    if (start + (int64_t)length > rows->count)
        return NO_ROWS;
    LIST_RESERVE(rows->leases, 1);
    Lease *lease = &rows->leases.items[index];
    memmove(lease + 1, lease, (rows->leases.count++ - index) * sizeof *lease);
    *lease = (Lease){start, length, users};
    return start;
}

void cache_rows_release(CacheRows *rows, int32_t start) {
    Lease *lease = rows->leases.items;
    while (lease->start != start)
        lease++;
    if (--lease->users == 0)
        memmove(lease, lease + 1, (rows->leases.items + --rows->leases.count - lease) * sizeof *lease);
}
