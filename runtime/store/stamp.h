// The stamp says whose run a folder is: what its recipe set, and which weights it read. A run's folder, each
// checkpoint and each finished adapter has one, and every command that takes up their tensors checks it here.
// Each check gives the cause alone, to which the caller adds the place and the remedy.
#ifndef QLC_STORE_STAMP_H
#define QLC_STORE_STAMP_H

#include "runtime/exec/job.h"

// Once the weights are loaded. It releases `members`, which are the caller's own.
bool stamp_write(const Job *job, json_object *members, const char *path, Error *error);

// Whether it has that learning fingerprint, or one of the array `equivalents`. Either may be NULL.
bool stamp_has_fingerprint(json_object *stamp, const char *fingerprint, json_object *equivalents);

// Names the keys that differ, if both the stamp and the caller have settings.
bool stamp_check_settings(json_object *stamp, json_object *settings, Error *cause);

// A sample of the weights is known before they are loaded, and is all that some stamps hold.
bool stamp_check_sample(json_object *stamp, uint64_t sample, Error *cause);

// Compares each tensor that has been read whole: of one source or NULL, or of the model and its teacher.
bool stamp_check_model(json_object *stamp, const Source *model, Error *cause);
bool stamp_check_digests(json_object *stamp, const Sources *sources, Error *cause);

// The same for every tensor of the model that the stamp knows, which it reads for the purpose.
bool stamp_check_all_digests(json_object *stamp, const Sources *sources, Error *cause);

// Whether it is the job's, but for its length and patience.
bool stamp_allows_extension(const Job *job, json_object *stamp);

// Every setting, for refusals and reports. It holds paths, so it stays out of what may be published.
void stamp_add_recipe(const Job *job, json_object *members);

// That a stamp in the job's output is the job's, with qlrun's remedy.
bool stamp_require_recipe(const Job *job, json_object *stamp, const char *path, Error *error);

json_object *json_new_hash(uint64_t hash);

#endif
