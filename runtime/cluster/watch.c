#include "runtime/cluster/watch.h"

#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/signals.h"

enum { TICK_US = 20000 };

static const double LONGEST_TICK_S = 1;       // a longer one means that the whole job was suspended
static const double LEAST_START_UP_S = 60;    // libraries can take a while to load
static const double LET_A_DEATH_SHOW_S = 0.5; // the others may notice a rank's death before it is complete
static const double MPIRUN_CLEAN_UP_S = 5, LONGEST_EXIT_S = 30;

typedef enum { PROCESS_RUNNING, PROCESS_STOPPED, PROCESS_GONE } ProcessState;

// What the launcher has seen of a rank.
typedef struct {
    int64_t beats;
    double quiet_s;
    ProcessState process;
    RankState state;
    int signal; // that killed it, if known
} Sighting;

static ProcessState process_state(pid_t pid) {
    char path[32], line[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *stream = fopen(path, "re");
    const char *name_end = stream && fgets(line, sizeof line, stream) ? strrchr(line, ')') : NULL;
    if (stream)
        fclose(stream);
    if (!name_end || name_end[2] == 'Z' || name_end[2] == 'X')
        return PROCESS_GONE;
    return name_end[2] == 'T' || name_end[2] == 't' ? PROCESS_STOPPED : PROCESS_RUNNING;
}

// The state is read after the process, so that a rank that has just finished does not seem to have died.
static void look(const Pulse *pulse, double tick_s, Sighting *seen) {
    seen->process = pulse->pid ? process_state(pulse->pid) : PROCESS_RUNNING;
    seen->state = pulse->state;
    int64_t beats = pulse->beats;
    seen->quiet_s = beats == seen->beats ? seen->quiet_s + tick_s : 0;
    seen->beats = beats;
}

// Null for a child that is not a rank, such as mpirun.
static Sighting *sighting_of(const Board *board, Sighting *seen, pid_t child) {
    for (int32_t i = 0; i < board->count; i++)
        if (board->pulses[i].pid == child)
            return &seen[i];
    return NULL;
}

// A process shows as dead before its last thread has ended, and only then does it have a status.
static bool collect(pid_t child, bool is_dead, int *status) {
    for (double start_s = clock_seconds(); waitpid(child, status, WNOHANG) != child; usleep(TICK_US))
        if (!is_dead || clock_seconds() - start_s >= LET_A_DEATH_SHOW_S)
            return false;
    return true;
}

// Gives how many children are left. `failure` keeps the first wait status that is not 0.
static size_t reap(Watch *watch, Sighting *seen, int *failure) {
    size_t left = 0;
    FOR_EACH (child, watch->children) {
        int status;
        Sighting *rank = sighting_of(watch->board, seen, *child);
        if (*child && collect(*child, rank && rank->process == PROCESS_GONE, &status)) {
            if (rank && WIFSIGNALED(status))
                rank->signal = WTERMSIG(status);
            *failure = *failure ? *failure : status;
            *child = 0;
        }
        left += *child != 0;
    }
    return left;
}

// Puts the rank and its host before the message. Always true.
static bool blame(const Board *board, int32_t index, Error *error) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    error_prepend(error, "rank %d on %s", board->first_rank + index, host);
    return true;
}

#define ENDED ", so the job ends; run the plan again to resume from its last checkpoint"

static bool find_dead(const Board *board, const Sighting *seen, Error *error) {
    for (int32_t i = 0; i < board->count; i++) {
        if (seen[i].process != PROCESS_GONE || seen[i].state == RANK_FINISHED)
            continue;
        if (seen[i].signal)
            error_set(error, "its process %d died of signal %d" ENDED, board->pulses[i].pid, seen[i].signal);
        else
            error_set(error, "its process %d died" ENDED, board->pulses[i].pid);
        return blame(board, i, error);
    }
    return false;
}

static bool find_failed(const Board *board, const Sighting *seen, ExitStatus *status, Error *error) {
    for (int32_t i = 0; i < board->count; i++)
        if (seen[i].state == RANK_FAILED && seen[i].quiet_s >= LET_A_DEATH_SHOW_S) {
            *status = board->pulses[i].status;
            *error = board->pulses[i].error;
            return blame(board, i, error);
        }
    return false;
}

// A rank that waits for others gets twice the time, so that the launcher of the one at fault speaks first.
static bool find_stalled(const Watch *watch, const Sighting *seen, Error *error) {
    const Board *board = watch->board;
    bool all_overdue = true;
    for (int32_t i = 0; i < board->count; i++) {
        bool stopped = seen[i].process == PROCESS_STOPPED;
        double limit_s =
            MAX((double)watch->timeout_s, stopped || board->pulses[i].training ? 0 : LEAST_START_UP_S);
        all_overdue &= seen[i].quiet_s >= 2 * limit_s;
        if (seen[i].quiet_s >= limit_s && (stopped || seen[i].state == RANK_WORKING)) {
            error_set(error, "its process %d has %s for %.0f s (--timeout)" ENDED, board->pulses[i].pid,
                      stopped ? "been frozen" : "made no progress", limit_s);
            return blame(board, i, error);
        }
    }
    if (all_overdue)
        error_set(
            error,
            "it has waited %.0f s (twice --timeout) for a node, a link or a GPU that does not answer" ENDED,
            seen[0].quiet_s);
    return all_overdue && blame(board, 0, error);
}

// Gives false if no rank has begun to train, in which case there is nothing to save.
static bool ask_to_stop(const Board *board, const Sighting *seen) {
    bool asked = false;
    for (int32_t i = 0; i < board->count; i++)
        if (board->pulses[i].training) {
            if (seen[i].process != PROCESS_GONE)
                kill(board->pulses[i].pid, SIGUSR1);
            asked = true;
        }
    return asked;
}

static ExitStatus final_status(const Board *board, int failure, Error *error) {
    *error->message = '\0';
    for (int32_t i = 0; i < board->count; i++)
        if (failure || board->pulses[i].state != RANK_FINISHED) {
            error_set(error, "a process of the job ended with status %d",
                      WIFSIGNALED(failure) ? 128 + WTERMSIG(failure) : WEXITSTATUS(failure));
            return EXIT_FAILED;
        }
    return board->pulses[0].status;
}

static ExitStatus watch_until_over(Watch *watch, Sighting *seen, Error *error) {
    const Board *board = watch->board;
    bool asked = false;
    int failure = 0;
    for (double before_s = clock_seconds();; usleep(TICK_US)) {
        double now_s = clock_seconds(), tick_s = MIN(now_s - before_s, LONGEST_TICK_S);
        before_s = now_s;
        for (int32_t i = 0; i < board->count; i++)
            look(&board->pulses[i], tick_s, &seen[i]);
        size_t left = reap(watch, seen, &failure);
        if (!asked && signals_ask_to_stop() && !(asked = ask_to_stop(board, seen))) {
            notify("qlrun", STOPPED_EARLY);
            return EXIT_RESUMABLE;
        }
        for (int32_t i = 0; left < watch->children.count && i < board->count; i++)
            look(&board->pulses[i], 0, &seen[i]); // one may have ended since the first look
        ExitStatus status = EXIT_FAILED;
        if (find_dead(board, seen, error) || find_failed(board, seen, &status, error) ||
            find_stalled(watch, seen, error))
            return status;
        if (left == 0)
            return final_status(board, failure, error);
    }
}

ExitStatus watch_ranks(Watch *watch, Error *error) {
    Sighting *seen = allocate(watch->board->count, sizeof *seen);
    ExitStatus status = watch_until_over(watch, seen, error);
    free(seen);
    return status;
}

static void signal_children(const Watch *watch, int number) {
    FOR_EACH (child, watch->children)
        if (*child)
            kill(*child, number);
}

// Gives true once this process has no children, its own or adopted.
static bool await_children(Watch *watch, double longest_s) {
    for (double start_s = clock_seconds(); clock_seconds() - start_s < longest_s;) {
        pid_t ended = waitpid(-1, NULL, WNOHANG);
        if (ended < 0)
            return true;
        FOR_EACH (child, watch->children)
            *child = *child == ended ? 0 : *child;
        if (ended == 0)
            usleep(TICK_US);
    }
    return false;
}

void watch_end(Watch *watch) {
    bool aborting = false; // mpirun does that once it has lost a rank, and a signal then crashes it
    for (int32_t i = 0; i < watch->board->count; i++) {
        const Pulse *pulse = &watch->board->pulses[i];
        bool unfinished = pulse->pid && pulse->state != RANK_FINISHED;
        if (unfinished && process_state(pulse->pid) != PROCESS_GONE)
            kill(pulse->pid, SIGKILL);
        aborting |= unfinished;
    }
    if (!aborting)
        signal_children(watch, SIGTERM); // which lets mpirun remove its shared memory
    if (!await_children(watch, MPIRUN_CLEAN_UP_S)) {
        signal_children(watch, SIGKILL);
        await_children(watch, LONGEST_EXIT_S);
    }
    free(watch->children.items);
}
