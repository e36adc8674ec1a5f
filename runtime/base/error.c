#include "runtime/base/error.h"

#include <stdarg.h>
#include <string.h>

void error_set(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void error_prepend(Error *error, const char *format, ...) {
    Error cause = *error, place;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(place.message, sizeof place.message, format, arguments);
    va_end(arguments);
    error_set(error, "%s: %s", place.message, cause.message);
}

void print_inert(FILE *stream, const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0; i < length; i++) {
        bool c1_control = bytes[i] == 0xC2 && i + 1 < length && bytes[i + 1] >= 0x80 && bytes[i + 1] < 0xA0;
        if (c1_control)
            fprintf(stream, "\\u%04x", bytes[++i]);
        else if ((bytes[i] < ' ' && bytes[i] != '\n' && bytes[i] != '\t') || bytes[i] == 0x7F)
            fprintf(stream, "\\x%02x", bytes[i]);
        else
            fputc(bytes[i], stream);
    }
}

void error_print(const char *program, const char *message) {
    fprintf(stderr, "%s: ", program);
    print_inert(stderr, message, strlen(message));
    fputc('\n', stderr);
}

void notify(const char *program, const char *format, ...) {
    Error note;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note.message, sizeof note.message, format, arguments);
    va_end(arguments);
    error_print(program, note.message);
}
