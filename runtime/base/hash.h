// Checksums and seeded shuffles. Stored files depend on both, so neither may ever change.
#ifndef QLC_BASE_HASH_H
#define QLC_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

uint64_t hash_bytes(const void *data, size_t length, uint64_t seed); // XXH3, 64 bits
uint64_t hash_combine(uint64_t seed, uint64_t value);

// Permutes the items uniformly, as a function of `seed` and `count` alone.
void shuffle(uint32_t *items, size_t count, uint64_t seed);

#endif
