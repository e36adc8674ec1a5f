// The tensor files that `load` instructions name: the model's, a teacher's, and saved adapters'.
#ifndef QLC_DEVICE_SOURCES_H
#define QLC_DEVICE_SOURCES_H

#include "runtime/format/plan.h"
#include "runtime/format/safetensors.h"

typedef struct {
    char *name;
    TensorStore store;
    uint64_t file_hash; // of a saved adapter
    // These three are sources_check's.
    LIST(const StoredTensor *) loaded; // in the plan's order, each with a reading
    Reading *readings;
    uint64_t sample; // a hash of some values of each, which neither the files' layout nor the plan's changes
} Source;

// A model's source has the name of its entry in the manifest, and of the flag that says where it is.
#define MODEL_SOURCE "model"
#define TEACHER_SOURCE "teacher"
#define ADAPTER_SOURCE "adapter " // and its name

typedef LIST(Source) Sources;

// An empty store under that name, for the caller to open.
TensorStore *sources_add(Sources *sources, const char *name);
void sources_close(Sources *sources);
Source *sources_named(const Sources *sources, const char *name); // NULL if there is none
const char *source_adapter(const Source *source);                // its name; NULL for a model's

// The tensor that a load reads into a buffer of that type, or NULL and what is wrong.
const StoredTensor *sources_find(const Sources *sources, const load_fields *load, Dtype dtype, Error *error);
// Likewise, for one of those that its name stands for.
const StoredTensor *sources_find_piece(const Sources *sources, const load_fields *load, int64_t piece,
                                       Dtype dtype, Error *error);
bool sources_read_number(const Sources *sources, const load_number_fields *load, float *number, Error *error);

// Finds every load's tensor, so that a missing one shows before anything is allocated.
bool sources_check(const Sources *sources, const Plan *plan, Error *error);
uint64_t sources_sample(const Sources *sources); // of all but a teacher, which its digests check

#endif
