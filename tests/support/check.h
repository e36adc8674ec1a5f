// C unit tests. A file tests/**/test_*.c defines cases with TEST; check.c supplies main.
// The program lists its cases with --list, runs those that it is given by name, or else runs all.
#ifndef QLC_TESTS_CHECK_H
#define QLC_TESTS_CHECK_H

#include <stdbool.h>
#include <string.h>

void check_register(const char *name, void (*run)(void));
_Noreturn void check_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
_Noreturn void check_skip(const char *reason);

#define TEST(name)                                                                                           \
    static void name(void);                                                                                  \
    __attribute__((constructor)) static void register_##name(void) {                                         \
        check_register(#name, name);                                                                         \
    }                                                                                                        \
    static void name(void)

#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : check_fail(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)
#define CHECK_CONTAINS(text, part) CHECK_THAT(strstr(text, part), "\"%s\" lacks \"%s\"", text, part)

#endif
