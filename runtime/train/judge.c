#include "runtime/train/judge.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/base/file.h"
#include "runtime/base/signals.h"

static const double TICK_S = 0.2, LEAVING_S = 10; // it gives each program a moment to end

static const char *command_of(const char *assignment, const char *name) {
    size_t length = strlen(name);
    return strncmp(assignment, name, length) == 0 && assignment[length] == '=' ? assignment + length + 1
                                                                               : NULL;
}

static bool is_program(json_object *reward) {
    return !json_text(reward, "score", NULL);
}

bool judge_check_programs(const Job *job, const Judging *judging, Error *error) {
    json_object *rewards = job->settings.rewards;
    size_t count = rewards ? json_object_array_length(rewards) : 0;
    FOR_EACH (assignment, judging->programs) {
        bool known = false;
        for (size_t i = 0; i < count; i++) {
            json_object *reward = json_object_array_get_idx(rewards, i);
            known |= is_program(reward) && command_of(*assignment, json_text(reward, "name", ""));
        }
        if (!known)
            return FAIL(error, "--reward %s: the plan has no reward of that name that needs a program",
                        *assignment);
    }
    for (size_t i = 0; i < count; i++) {
        json_object *reward = json_object_array_get_idx(rewards, i);
        const char *name = json_text(reward, "name", "");
        int given = 0;
        FOR_EACH (assignment, judging->programs)
            given += command_of(*assignment, name) != NULL;
        if (is_program(reward) && given != 1)
            return FAIL(error, "the reward %s has no function, so name one program: --reward %s=COMMAND",
                        name, name);
    }
    return true;
}

// The process times the programs and the functions itself.
static bool await_line(Judge *judge, bool abortable, Error *error) {
    do {
        pulse_beat(judge->cluster->pulse);
        if (!child_read(&judge->process, TICK_S, SIZE_MAX, &judge->line, error))
            return FAIL_AT(error, "the qlc that judges the answers");
    } while (!judge->line.count && !(abortable && signals_ask_to_stop()));
    if (judge->line.count)
        return true;
    child_stop(&judge->process, 0);
    return FAIL(error, "stopped while the answers were judged");
}

static bool read_reply(Judge *judge, Error *error) {
    json_object_put(judge->reply);
    judge->reply = NULL;
    if (!json_parse(judge->line.items, judge->line.count, &judge->reply, error))
        return FAIL_AT(error, "the reply of the qlc that judges the answers");
    const char *failure = json_text(judge->reply, "error", NULL);
    return !failure || FAIL(error, "%s", failure);
}

static bool receive(Judge *judge, bool abortable, Error *error) {
    Cluster *cluster = judge->cluster;
    Bytes *line = &judge->line;
    bool ok = cluster->rank > 0 || await_line(judge, abortable, error);
    size_t length = line->count;
    if (!cluster_all(cluster, ok, error) || !cluster_broadcast(cluster, &length, sizeof length, 0, error))
        return false;
    line->count = 0;
    LIST_RESERVE(*line, length + 1);
    line->count = length;
    return cluster_broadcast(cluster, line->items, (int64_t)length, 0, error) &&
           cluster_all(cluster, read_reply(judge, error), error);
}

static bool start_process(Judge *judge, const Job *job, const Judging *judging, Error *error) {
    const Locations *locations = judging->locations;
    char *own = path_absolute("/proc/self/exe"), *folder = path_folder(own);
    LIST(char *) words = {0};
    LIST_PUSH(words, path_join(folder, "qlc"));
    LIST_PUSH(words, text_copy("judge"));
    LIST_PUSH(words, text_format("%s%s", *locations->plan == '-' ? "./" : "", locations->plan));
    LIST_PUSH(words, text_format("--output=%s", job->output));
    LIST_PUSH(words, text_format("--timeout=%" PRId64, judging->timeout_s));
    if (locations->model)
        LIST_PUSH(words, text_format("--model=%s", locations->model));
    FOR_EACH (assignment, judging->programs)
        LIST_PUSH(words, text_format("--reward=%s", *assignment));
    LIST_PUSH(words, NULL);
    bool ok = child_start(&judge->process, words.items, true, error) ||
              FAIL_AT(error, "a plan that samples needs qlc beside qlrun");
    FOR_EACH (word, words)
        free(*word);
    free(words.items);
    free(folder);
    free(own);
    return ok;
}

bool judge_open(Judge *judge, const Job *job, const Judging *judging, Cluster *cluster, Error *error) {
    if (!job->settings.rewards)
        return true;
    judge->cluster = cluster;
    return cluster_all(cluster, cluster->rank > 0 || start_process(judge, job, judging, error), error) &&
           receive(judge, false, error);
}

bool judge_ask(Judge *judge, json_object *request, bool abortable, Error *error) {
    if (judge->cluster->rank == 0) {
        const char *text = json_print(request, false);
        child_send(&judge->process, text, strlen(text));
        child_send(&judge->process, "\n", 1);
    }
    json_object_put(request);
    return receive(judge, abortable, error);
}

bool judge_add_metrics(const Judge *judge, Metrics *metrics, Error *error) {
    json_object *reported = json_member(judge->reply, "metrics", json_type_object);
    if (!reported)
        return true;
    json_object_object_foreach (reported, name, value) {
        if (!metrics_add(metrics, name, json_object_get_double(value), error))
            return false;
    }
    return true;
}

void judge_close(Judge *judge) {
    child_stop(&judge->process, LEAVING_S);
    json_object_put(judge->reply);
    free(judge->line.items);
    *judge = (Judge){0};
}
