// How failures travel: a fallible function returns false and fills in one message. Only main prints it.
#ifndef QLC_BASE_ERROR_H
#define QLC_BASE_ERROR_H

#include <stdbool.h>
#include <stdio.h>

typedef enum {
    EXIT_DONE = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2,
    EXIT_DOES_NOT_FIT = 3,
    EXIT_RESUMABLE = 75,
} ExitStatus;

typedef struct {
    char message[2048];
} Error;

void error_set(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
void error_prepend(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Both are false, for `return FAIL(...)`. FAIL_AT puts "place: " before the message already there.
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)
#define FAIL_AT(error, ...) (error_prepend(error, __VA_ARGS__), false)

// Prints text with every control character but newline and tab spelled out, so a terminal obeys none.
void print_inert(FILE *stream, const char *text, size_t length);

// Both print "program: message" and a newline to standard error.
void error_print(const char *program, const char *message);
void notify(const char *program, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
