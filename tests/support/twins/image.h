// An image is one block of memory that holds all of a case's operands, with guard bytes around them and
// between their rows. Guards and unwritten outputs hold POISON, which is a NaN in every float type.
#ifndef QLC_TESTS_TWINS_IMAGE_H
#define QLC_TESTS_TWINS_IMAGE_H

#include "tests/support/twins/cases.h"

enum { POISON = 0xFF, GUARD_BYTES = 1024, IMAGE_ALIGNMENT_BYTES = 256 };

typedef struct {
    const Case *source;
    Arguments args; // with strides but no data
    int64_t offsets[MAX_OPERANDS], bytes;
} Layout;

Layout image_layout(const Case *source);

// The arguments of a case whose image, on the host or a device, starts here.
Arguments image_arguments(const Layout *layout, uint8_t *image);

uint8_t *image_create(const Layout *layout); // with its inputs filled in; released with free

// Describes the first byte that differs outside the op's outputs, or gives NULL. The caller frees the text.
char *image_stray_write(const Layout *layout, uint8_t *before, uint8_t *after);

#endif
