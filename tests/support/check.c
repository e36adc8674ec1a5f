#include "tests/support/check.h"

#include <stdarg.h>
#include <stdio.h>

#include "runtime/base/memory.h"

enum { EXIT_SKIPPED = 77 };

typedef struct {
    const char *name;
    void (*run)(void);
} Case;

static LIST(Case) cases;

void check_register(const char *name, void (*run)(void)) {
    LIST_PUSH(cases, (Case){name, run});
}

void check_fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

void check_skip(const char *reason) {
    puts(reason);
    exit(EXIT_SKIPPED);
}

int main(int argc, char **argv) {
    bool listing = argc == 2 && strcmp(argv[1], "--list") == 0;
    int found = 0;
    FOR_EACH (test, cases) {
        bool named = argc == 1;
        for (int i = 1; i < argc; i++)
            named |= strcmp(argv[i], test->name) == 0;
        found += named;
        if (listing)
            puts(test->name);
        else if (named)
            test->run();
    }
    CHECK_THAT(listing || found >= argc - 1, "no such case");
    return 0;
}
