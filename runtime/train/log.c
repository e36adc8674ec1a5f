#include "runtime/train/log.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/train/overflow.h"

enum { STEPS_IN_MEAN = 20 };
static const double TERMINAL_INTERVAL_S = 0.1, FILE_INTERVAL_S = 10;

Log log_start(const Settings *settings, const History *history) {
    return (Log){.settings = settings, .history = history, .terminal = isatty(STDERR_FILENO)};
}

void log_end_line(Log *log) {
    if (log->line_open)
        fputc('\n', stderr);
    log->line_open = false;
}

static json_object *start_line(int64_t step, const char *prefix, const Metrics *metrics) {
    json_object *line = json_object_new_object();
    json_object_object_add(line, "step", json_object_new_int64(step));
    for (int i = 0; i < metrics->count; i++) {
        char *name = text_format("%s%s", prefix, metrics->items[i].name);
        json_object_object_add(line, name, json_new_number(metrics->items[i].value));
        free(name);
    }
    return line;
}

static bool finish_line(const Log *log, json_object *line, Error *error) {
    if (log->settings->random_weights)
        json_object_object_add(line, "weights", json_object_new_string("random"));
    bool ok = history_append(log->history, line, error);
    json_object_put(line);
    return ok;
}

// A loss on sampled answers stays near 0 however well they do.
static const char *headline(const Metrics *metrics) {
    return isnan(metrics_value(metrics, "reward")) ? "loss" : "reward";
}

static void show_progress(Log *log, int64_t step, const Outcome *outcome) {
    // The first step also warms the device up, so it leaves the mean as soon as there is a second.
    int64_t weight = MIN(MAX(log->steps_timed, 1), STEPS_IN_MEAN), steps = log->settings->steps;
    log->mean_step_s += (outcome->seconds - log->mean_step_s) / (double)weight;
    double now_s = clock_seconds(), interval_s = log->terminal ? TERMINAL_INTERVAL_S : FILE_INTERVAL_S;
    if (log->steps_timed++ > 0 && step < steps && now_s - log->shown_at_s < interval_s)
        return;
    int64_t left_s = llround(log->mean_step_s * (double)(steps - step));
    fprintf(stderr, "%sstep %" PRId64 "/%" PRId64 "  %s %.4f  %.0f tokens/s  ETA %" PRId64 ":%02d:%02d%s",
            log->terminal ? "\r" : "", step, steps, headline(&outcome->metrics),
            metrics_value(&outcome->metrics, headline(&outcome->metrics)),
            (double)outcome->tokens / outcome->seconds, left_s / 3600, (int)(left_s / 60 % 60),
            (int)(left_s % 60), log->terminal ? "\033[K" : "\n");
    log->line_open = log->terminal;
    log->shown_at_s = now_s;
}

void log_preparation(Log *log, int64_t batch, int64_t batches) {
    double now_s = clock_seconds(), interval_s = log->terminal ? TERMINAL_INTERVAL_S : FILE_INTERVAL_S;
    if (!log->history || (batch > 1 && batch < batches && now_s - log->shown_at_s < interval_s))
        return;
    log->line_open = log->terminal && batch < batches;
    fprintf(stderr, "%spreparing %" PRId64 "/%" PRId64 "%s", log->terminal ? "\r" : "", batch, batches,
            log->line_open ? "" : "\n");
    log->shown_at_s = now_s;
}

static void add_device_bytes(json_object *line, const int64_t *device_bytes, int32_t ranks) {
    json_object *each = json_object_new_array();
    int64_t largest = 0;
    for (int32_t rank = 0; rank < ranks; rank++) {
        json_object_array_add(each, json_object_new_int64(device_bytes[rank]));
        largest = MAX(largest, device_bytes[rank]);
    }
    json_object_object_add(line, "device_bytes", json_object_new_int64(largest));
    if (ranks > 1)
        json_object_object_add(line, "rank_device_bytes", each);
    else
        json_object_put(each);
}

bool log_step(Log *log, int64_t step, const Outcome *outcome, const int64_t *device_bytes, int32_t ranks,
              Error *error) {
    if (!log->history)
        return true;
    json_object *line = start_line(step, "", &outcome->metrics);
    json_object_object_add(line, "learning_rate", json_new_number(outcome->learning_rate));
    if (outcome->skipped_steps > 0 || !isnan(metrics_value(&outcome->metrics, LOSS_SCALE_METRIC)))
        json_object_object_add(line, "skipped_steps", json_object_new_int64(outcome->skipped_steps));
    json_object_object_add(line, "tokens", json_object_new_int64(outcome->tokens));
    json_object_object_add(line, "tokens_per_s",
                           json_new_number(round(10 * (double)outcome->tokens / outcome->seconds) / 10));
    add_device_bytes(line, device_bytes, ranks);
    json_object_object_add(line, "planned_bytes", json_object_new_int64(log->settings->largest_total_bytes));
    show_progress(log, step, outcome);
    if (overflow_happened(&outcome->metrics)) {
        log_end_line(log);
        fprintf(stderr, "step %" PRId64 "/%" PRId64 "  fp16 overflow: update skipped, loss scale halved\n",
                step, log->settings->steps);
    }
    return finish_line(log, line, error);
}

bool log_evaluation(Log *log, int64_t step, const Outcome *outcome, Error *error) {
    if (!log->history)
        return true;
    log_end_line(log);
    fprintf(stderr, "step %" PRId64 "/%" PRId64 "  eval %s %.4f\n", step, log->settings->steps,
            headline(&outcome->metrics), metrics_value(&outcome->metrics, headline(&outcome->metrics)));
    return finish_line(log, start_line(step, "eval_", &outcome->metrics), error);
}
