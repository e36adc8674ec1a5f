// Tries a backend's kernel on every case of an op, through the Backend table alone.
#ifndef QLC_TESTS_TWINS_TWINS_H
#define QLC_TESTS_TWINS_TWINS_H

#include <stdio.h>

#include "kernels/backend.h"
#include "tests/support/check.h"
#include "tests/support/twins/values.h"

// Gives the expected outputs. It may overwrite the operands, which are on the host.
typedef Values Reference(Op op, const Arguments *args);

Reference cpu_reference;     // the CPU's kernel
Reference formula_reference; // the op's definition, worked out plainly in double

// Each case runs twice with its least scratch and twice with its useful scratch. It fails if the two runs
// differ, if a byte outside the outputs changes, or if an output is NaN or too far from the reference's.
// Reports every failing case, and gives their number. An op with no case counts as one.
int twins_failures(const Backend *backend, Op op, Reference *reference, FILE *report);

// Registers a test that has the op's name and calls run(op). TEST would clash with libc's random and div.
#define OP_TEST(name, run)                                                                                   \
    static void test_##name(void) {                                                                          \
        run(OP_##name);                                                                                      \
    }                                                                                                        \
    __attribute__((constructor)) static void register_##name(void) {                                         \
        check_register(#name, test_##name);                                                                  \
    }

#endif
