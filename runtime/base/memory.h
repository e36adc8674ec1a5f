// Heap helpers and growable lists. Running out of heap ends the process, so callers do not check.
#ifndef QLC_BASE_MEMORY_H
#define QLC_BASE_MEMORY_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

static inline int64_t round_up(int64_t value, int64_t unit) {
    return divide_up(value, unit) * unit;
}

// Zeroed, and released with free.
__attribute__((returns_nonnull)) void *allocate(size_t count, size_t item_bytes);
__attribute__((returns_nonnull)) char *text_copy(const char *text);
__attribute__((returns_nonnull, format(printf, 1, 2))) char *text_format(const char *format, ...);
__attribute__((returns_nonnull)) char *text_format_list(const char *format, va_list arguments);

// A zeroed list is empty; free(list.items) releases it. Growing moves the items.
#define LIST(type)                                                                                           \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }
#define LIST_RESERVE(list, extra)                                                                            \
    ((list).items = list_grow((list).items, &(list).capacity, (list).count + (extra), sizeof *(list).items))
#define LIST_PUSH(list, ...) (LIST_RESERVE(list, 1), (list).items[(list).count++] = (__VA_ARGS__))
#define FOR_EACH(item, list)                                                                                 \
    for (__typeof__((list).items + 0) item = (list).items; item && item < (list).items + (list).count; item++)

__attribute__((returns_nonnull)) void *list_grow(void *items, size_t *capacity, size_t needed,
                                                 size_t item_bytes);

typedef LIST(char) Bytes;

// Both keep a NUL after the last byte, so `items` is also a C string.
void bytes_append(Bytes *bytes, const void *data, size_t length);
void bytes_format(Bytes *bytes, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
