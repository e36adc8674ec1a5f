#include "runtime/base/memory.h"

#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LONG_LIST_BYTES = 8 << 20 };

static void *checked(void *memory) {
    if (!memory) {
        fputs("out of host memory\n", stderr);
        _Exit(1);
    }
    return memory;
}

void *allocate(size_t count, size_t item_bytes) {
    return checked(calloc(count ? count : 1, item_bytes));
}

char *text_copy(const char *text) {
    return checked(strdup(text));
}

char *text_format_list(const char *format, va_list arguments) {
    char *text;
    return checked(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *text_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    return text;
}

void *list_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (items && needed <= *capacity)
        return items;
    *capacity = MAX(needed, *capacity * 2 + 8);
    items = checked(reallocarray(items, *capacity, item_bytes));
    if (*capacity * item_bytes >=
        LONG_LIST_BYTES) { // faulting it in by small pages takes longer than filling it
        size_t lead = (uintptr_t)items % (size_t)getpagesize();
        madvise((char *)items - lead, lead + malloc_usable_size(items), MADV_HUGEPAGE);
    }
    return items;
}

void bytes_append(Bytes *bytes, const void *data, size_t length) {
    LIST_RESERVE(*bytes, length + 1);
    if (length)
        memcpy(bytes->items + bytes->count, data, length);
    bytes->count += length;
    bytes->items[bytes->count] = '\0';
}

void bytes_format(Bytes *bytes, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    bytes_append(bytes, text, strlen(text));
    free(text);
}
