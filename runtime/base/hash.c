#include "runtime/base/hash.h"

#include <xxhash.h>

uint64_t hash_bytes(const void *data, size_t length, uint64_t seed) {
    return XXH3_64bits_withSeed(data, length, seed);
}

uint64_t hash_combine(uint64_t seed, uint64_t value) {
    const uint64_t pair[2] = {seed, value};
    return XXH3_64bits(pair, sizeof pair);
}

void shuffle(uint32_t *items, size_t count, uint64_t seed) {
    for (size_t left = count; left > 1; left--) {
        size_t chosen = hash_combine(seed, left) % left;
        uint32_t item = items[chosen];
        items[chosen] = items[left - 1];
        items[left - 1] = item;
    }
}
