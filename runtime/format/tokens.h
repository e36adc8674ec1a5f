// The token file: a plan's prepared examples, unpacked, in checksummed zstd blocks with an index.
// Writing streams and reading is by random access, so memory grows only with the number of examples.
#ifndef QLC_FORMAT_TOKENS_H
#define QLC_FORMAT_TOKENS_H

#include "runtime/format/example.h"

typedef enum { SPLIT_TRAIN, SPLIT_EVAL, SPLIT_COUNT } Split;

typedef struct TokensWriter TokensWriter;

// With a NULL path nothing is written, and only the hash comes out.
TokensWriter *tokens_create(const char *path, Error *error);
// Every example has the fields of the first, in the same order.
bool tokens_append(TokensWriter *writer, const Example *example, Error *error);
// Each split lists examples by the order of their appending. The hash covers the examples and the
// splits, not their compression. The file appears at its path only now.
bool tokens_finish(TokensWriter *writer, const uint32_t *const splits[SPLIT_COUNT],
                   const size_t split_sizes[SPLIT_COUNT], uint64_t *hash, Error *error);
void tokens_writer_free(TokensWriter *writer); // discards an unfinished file; takes NULL

typedef struct Tokens Tokens;

// Checks the version and every checksum, and allocates all that reading will need.
Tokens *tokens_open(const char *path, Error *error);
void tokens_close(Tokens *tokens); // takes NULL
uint64_t tokens_hash(const Tokens *tokens);
unsigned tokens_permissions(const Tokens *tokens); // which are those of its data
size_t tokens_count(const Tokens *tokens, Split split);
ExampleSize tokens_size(const Tokens *tokens, Split split, size_t index);
// The example's arrays last until the next read.
bool tokens_read(Tokens *tokens, Split split, size_t index, Example *example, Error *error);

#endif
