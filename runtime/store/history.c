#include "runtime/store/history.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime/base/file.h"
#include "runtime/format/events.h"

#define EVENTS_PREFIX "events.out.tfevents."
#define EVENTS_SUFFIX ".qlrun"
#define EVALUATION_PREFIX "eval_"

typedef int64_t LengthThrough(FILE *stream, int64_t last_step);

static bool fail_on(const Path *path, Error *error) {
    return FAIL(error, "%s: %s", path->text, strerror(errno));
}

// A line that cannot be read stays if one that is kept follows it.
static int64_t metrics_bytes_through(FILE *stream, int64_t last_step) {
    char *text = NULL;
    size_t capacity = 0;
    int64_t kept_bytes = 0, step = -1;
    for (ssize_t length; step <= last_step && (length = getline(&text, &capacity, stream)) > 0;) {
        json_object *line = NULL;
        bool whole = text[length - 1] == '\n' && json_parse(text, length - 1, &line, &(Error){0});
        step = whole ? json_integer(line, "step", -1) : -1;
        if (step >= 0 && step <= last_step)
            kept_bytes = ftell(stream);
        json_object_put(line);
    }
    free(text);
    return kept_bytes;
}

// Step 0 is the first evaluation, which no checkpoint covers.
static bool cut(const Path *path, LengthThrough *length_through, int64_t done_steps, Error *error) {
    FILE *stream = fopen(path->text, "re");
    if (!stream)
        return errno == ENOENT || fail_on(path, error);
    int64_t kept_bytes = done_steps > 0 ? length_through(stream, done_steps) : 0;
    bool ok = (!ferror(stream) && truncate(path->text, kept_bytes) == 0) || fail_on(path, error);
    fclose(stream);
    return ok;
}

// When the start that wrote this file was, or -1 if the file is not ours.
static int64_t start_of_events(const char *name) {
    char started_s[13];
    int end = 0;
    bool ours = sscanf(name, EVENTS_PREFIX "%12[0-9]%n", started_s, &end) == 1 &&
                strcmp(name + end, EVENTS_SUFFIX) == 0;
    return ours ? strtoll(started_s, NULL, 10) : -1;
}

// Files that end up empty stay, since a TensorBoard that is running may be following one.
static bool cut_events(const Job *job, int64_t done_steps, int64_t *newest_s, Error *error) {
    Names names = names_in(in_output(job, EVENTS_FOLDER).text, EVENTS_PREFIX);
    bool ok = true;
    FOR_EACH (name, names) {
        Path path = in_output(job, EVENTS_FOLDER "/%s", *name);
        *newest_s = MAX(*newest_s, start_of_events(*name));
        ok = ok && (start_of_events(*name) < 0 || cut(&path, events_bytes_through, done_steps, error));
    }
    names_free(&names);
    return ok;
}

// A kill may have cut even the first line short.
static bool holds_metrics(const Path *path) {
    static const char START[] = "{\"step\"";
    FILE *stream = fopen(path->text, "re");
    if (!stream)
        return true;
    char start[sizeof START - 1];
    size_t length = fread(start, 1, sizeof start, stream);
    rewind(stream);
    bool ours = memcmp(start, START, length) == 0 || metrics_bytes_through(stream, INT64_MAX) > 0;
    fclose(stream);
    return ours;
}

static bool holds_samples(const Path *path) {
    FILE *stream = fopen(path->text, "re");
    int end = 0;
    if (stream) {
        (void)!fscanf(stream, "{\"step\":%*[ 0-9], \"example\":%*[ 0-9], \"prompt_ids\"%n", &end);
        fclose(stream);
    }
    return end > 0;
}

static bool keep_lines(const Job *job, const char *file, Error *error) {
    return set_aside(in_output(job, "%s", file).text, in_output(job, "%s" KEPT, file).text, NOT_OURS, error);
}

static bool discard_lines(const Job *job, const char *file, bool stamped, Error *error) {
    Path path = in_output(job, "%s", file);
    return (stamped && holds_metrics(&path)) || !path_is_taken(path.text) ? tree_remove(path.text, error)
                                                                          : keep_lines(job, file, error);
}

// A run that samples nothing leaves a file of that name alone, unless an earlier run wrote it.
static bool discard_samples(const Job *job, const char *file, bool stamped, Error *error) {
    Path path = in_output(job, "%s", file);
    return !(job->settings.rewards || (stamped && holds_samples(&path))) ||
           discard_lines(job, file, stamped, error);
}

bool history_end_samples(const Job *job, int64_t last_step, Error *error) {
    Path training = in_output(job, SAMPLES_FILE), evaluation = in_output(job, EVAL_SAMPLES_FILE);
    return !job->settings.rewards || (cut(&training, metrics_bytes_through, last_step, error) &&
                                      cut(&evaluation, metrics_bytes_through, last_step, error));
}

bool history_discard(const Job *job, bool stamped, Error *error) {
    Names names = names_in(in_output(job, EVENTS_FOLDER).text, EVENTS_PREFIX);
    bool ok = discard_lines(job, METRICS_FILE, stamped, error) &&
              discard_samples(job, SAMPLES_FILE, stamped, error) &&
              discard_samples(job, EVAL_SAMPLES_FILE, stamped, error);
    FOR_EACH (name, names)
        ok = ok && (start_of_events(*name) < 0 ||
                    tree_remove(in_output(job, EVENTS_FOLDER "/%s", *name).text, error));
    names_free(&names);
    return ok;
}

static bool open_at_end(HistoryFile *file, Error *error) {
    file->stream = fopen(file->path.text, "ae");
    return file->stream || fail_on(&file->path, error);
}

static bool flush(const HistoryFile *file, Error *error) {
    return (fflush(file->stream) == 0 && !ferror(file->stream)) || fail_on(&file->path, error);
}

// TensorBoard follows a file only forwards, and takes files in the order of their names. So each start has
// a new one, named to come last whatever the clock says.
static bool open_events(HistoryFile *events, const Job *job, int64_t done_steps, Error *error) {
    int64_t newest_s = 0;
    if (!folder_create(in_output(job, EVENTS_FOLDER).text, error) ||
        !cut_events(job, done_steps, &newest_s, error))
        return false;
    events->path = in_output(job, EVENTS_FOLDER "/" EVENTS_PREFIX "%010" PRId64 EVENTS_SUFFIX,
                             MAX((int64_t)time(NULL), newest_s + 1));
    if (!open_at_end(events, error))
        return false;
    events_write_start(events->stream, done_steps > 0 ? done_steps + 1 : 0);
    return flush(events, error);
}

// Samples spell out the prompts, so they are as private as the tokens.
static bool create_samples(const Job *job, const char *file, Split split, Error *error) {
    bool is_sampled = split == SPLIT_TRAIN ? job->settings.rewards != NULL : job->settings.samples_held_out;
    if (!is_sampled || tokens_count(job->tokens, split) == 0)
        return true;
    Path path = in_output(job, "%s", file);
    int descriptor =
        open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC, tokens_permissions(job->tokens) | S_IWUSR);
    return (descriptor >= 0 && close(descriptor) == 0) || fail_on(&path, error);
}

bool history_open(History *history, const Job *job, int64_t done_steps, Error *error) {
    history->metrics.path = in_output(job, METRICS_FILE);
    return (holds_metrics(&history->metrics.path) || keep_lines(job, METRICS_FILE, error)) &&
           cut(&history->metrics.path, metrics_bytes_through, done_steps, error) &&
           open_at_end(&history->metrics, error) && open_events(&history->events, job, done_steps, error) &&
           create_samples(job, SAMPLES_FILE, SPLIT_TRAIN, error) &&
           create_samples(job, EVAL_SAMPLES_FILE, SPLIT_EVAL, error);
}

void history_close(History *history) {
    if (history->metrics.stream)
        fclose(history->metrics.stream);
    if (history->events.stream)
        fclose(history->events.stream);
    *history = (History){0};
}

// The tags are those of transformers' Trainer: train/loss, eval/loss.
static void write_scalars(FILE *stream, json_object *line) {
    Bytes summary = {0};
    json_object_object_foreach (line, name, value) {
        bool number =
            json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
        if (!number || strcmp(name, "step") == 0)
            continue;
        size_t prefix = strlen(EVALUATION_PREFIX);
        char *tag = strncmp(name, EVALUATION_PREFIX, prefix) == 0 ? text_format("eval/%s", name + prefix)
                                                                  : text_format("train/%s", name);
        events_add_scalar(&summary, tag, (float)json_object_get_double(value));
        free(tag);
    }
    events_write_summary(stream, json_integer(line, "step", 0), &summary);
    free(summary.items);
}

bool history_append(const History *history, json_object *line, Error *error) {
    fprintf(history->metrics.stream, "%s\n", json_print(line, false));
    if (!flush(&history->metrics, error))
        return false;
    write_scalars(history->events.stream, line);
    return flush(&history->events, error);
}

bool history_sync(const History *history, Error *error) {
    return (fsync(fileno(history->metrics.stream)) == 0 || fail_on(&history->metrics.path, error)) &&
           (fsync(fileno(history->events.stream)) == 0 || fail_on(&history->events.path, error));
}
