// safetensors files: finding tensors in one file or in a model's shards, and writing a header.
#ifndef QLC_FORMAT_SAFETENSORS_H
#define QLC_FORMAT_SAFETENSORS_H

#include "kernels/ops.h"
#include "runtime/base/error.h"
#include "runtime/base/memory.h"
#include "runtime/format/digest.h"

// The part of a stored tensor that has been read: a run of its bytes, in the order of reading.
typedef struct {
    int64_t first_bytes, bytes;
    Digest digest;
} Reading;

// Where a tensor's bytes are. A vector has one row; more dimensions fold into the rows.
typedef struct {
    char *name;
    const char *path;
    int descriptor;
    Dtype dtype; // DTYPE_COUNT for a type that we do not read
    int64_t rows, columns, offset_bytes, bytes;
    int64_t height;       // the rows of a matrix, or of each in a stack: the second of three or more axes
    bool other_fp8;       // a kind that is not E4M3, for which its bytes must not be taken
    bool vector;          // it has one dimension
    bool read_transposed; // stored_read numbers its elements down the columns
    Reading *reading;     // where stored_load records itself; may be NULL
} StoredTensor;

typedef struct {
    char *path;
    int descriptor;
} StoredFile;

// Starts zeroed, and is closed whatever happens.
typedef struct {
    char *origin; // the file or folder, for messages
    LIST(StoredFile) files;
    LIST(StoredTensor) tensors; // sorted by name
} TensorStore;

// Both read only headers, and check that every tensor lies inside its file.
bool store_open_file(TensorStore *store, const char *path, Error *error);
bool store_open_model(TensorStore *store, const char *folder, Error *error);
void store_close(TensorStore *store);

// Every name that starts with `from` starts with `to` instead.
void store_rename(TensorStore *store, const char *from, const char *to);

// Both give the tensor, or NULL and what is wrong. The second requires that it can be read as `wanted`: a
// float tensor of that shape or, if `wanted` is u8, one of any type and shape with that many bytes.
const StoredTensor *store_named(const TensorStore *store, const char *name, Error *error);
const StoredTensor *store_find(const TensorStore *store, const char *name, Tensor wanted, Error *error);

// Reads `count` elements from element `first` on, converted to the float type `dtype`, or bytes if it is u8.
bool stored_read(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                 Error *error);

// The same on several threads, which also hash what they read; with no `to`, they only hash. A load that
// does not continue the tensor's reading starts it again.
bool stored_load(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                 Error *error);

// A checkpoint may hold a head that its config ties to the embeddings. Fails if the two then differ, since
// transformers would use both.
bool store_check_tie(const TensorStore *store, const char *head, const char *embeddings, Error *error);

// Starts a file whose tensors, of which only name, dtype and shape matter, will follow in this order.
void safetensors_write_header(FILE *stream, const StoredTensor *tensors, size_t count);

#endif
