#include "runtime/base/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/clock.h"

enum { TICK_MS = 20, READ_BYTES = 1 << 16 };

// It leads the group, and its input ends only with this process. No handler could serve for a SIGKILL.
static char *const GUARD[] = {"/bin/sh", "-c", "trap '' TERM HUP INT USR1; read _; kill -s KILL 0", NULL};

// A `group` of 0 is a new one. Gives an errno.
static int spawn(pid_t *pid, char *const command[], pid_t group, bool shielded, int input, int output) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t blocked, usual;
    sigemptyset(&blocked);
    for (const int *number = (const int[]){SIGTERM, SIGHUP, SIGINT, SIGUSR1, 0}; shielded && *number;
         number++)
        sigaddset(&blocked, *number);
    sigfillset(&usual);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    posix_spawnattr_setpgroup(&attributes, group);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setsigdefault(&attributes, &usual);
    int failure = posix_spawn(pid, command[0], &actions, &attributes, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

bool child_start(Child *child, char *const command[], bool shielded, Error *error) {
    int life[2] = {-1, -1}, to[2] = {-1, -1}, from[2] = {-1, -1};
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); // if it is ignored, children leave no status
    int failure = pipe2(life, O_CLOEXEC) || pipe2(to, O_CLOEXEC) || pipe2(from, O_CLOEXEC) ||
                          fcntl(to[1], F_SETFL, O_NONBLOCK)
                      ? errno
                      : spawn(&child->guard, GUARD, 0, false, life[0], STDERR_FILENO);
    failure = failure ? failure : spawn(&child->pid, command, child->guard, shielded, to[0], from[1]);
    child->lifeline = life[1], child->input = to[1], child->output = from[0];
    close(life[0]);
    close(to[0]);
    close(from[1]);
    return !failure || FAIL(error, "%s cannot be run: %s", command[0], strerror(failure));
}

void child_send(Child *child, const char *text, size_t length) {
    if (child->sent_bytes == child->unsent.count)
        child->sent_bytes = child->unsent.count = 0;
    bytes_append(&child->unsent, text, length);
}

// It stays a zombie, so that its id is not reused.
static bool has_ended(const Child *child, siginfo_t *end) {
    end->si_pid = 0;
    return waitid(P_PID, (id_t)child->pid, end, WEXITED | WNOHANG | WNOWAIT) == 0 && end->si_pid;
}

static void close_once(int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

// Whether anything came. A program that has closed either pipe will end, or be found too slow.
static bool move_bytes(Child *child) {
    size_t left = child->unsent.count - child->sent_bytes;
    struct pollfd ends[] = {{child->output, POLLIN, 0}, {left ? child->input : -1, POLLOUT, 0}};
    if (poll(ends, COUNT_OF(ends), TICK_MS) <= 0)
        return false;
    ssize_t sent = ends[1].revents ? write(child->input, child->unsent.items + child->sent_bytes, left) : 0;
    child->sent_bytes += sent >= 0 ? (size_t)sent : errno == EPIPE ? left : 0;
    if (!ends[0].revents)
        return false;
    char piece[READ_BYTES];
    ssize_t length = read(child->output, piece, sizeof piece);
    if (length > 0)
        bytes_append(&child->unread, piece, length);
    else
        close_once(&child->output);
    return length > 0;
}

static bool take_line(Bytes *unread, Bytes *line) {
    const char *end = unread->count ? memchr(unread->items, '\n', unread->count) : NULL;
    if (!end)
        return false;
    bytes_append(line, unread->items, end + 1 - unread->items);
    unread->count -= line->count;
    memmove(unread->items, end + 1, unread->count);
    return true;
}

bool child_read(Child *child, double seconds, size_t most_bytes, Bytes *line, Error *error) {
    line->count = 0;
    for (double end_s = clock_seconds() + seconds; !take_line(&child->unread, line);) {
        if (child->unread.count > most_bytes)
            return FAIL(error, "wrote a line of more than %zu bytes", most_bytes);
        if (clock_seconds() > end_s)
            break;
        siginfo_t end;
        bool ended = has_ended(child, &end); // first, since it may write a line just before
        if (move_bytes(child) || !ended)
            continue;
        return end.si_code == CLD_EXITED
                   ? FAIL(error, "ended with status %d", end.si_status)
                   : FAIL(error, "was killed by signal %d (%s)", end.si_status, strsignal(end.si_status));
    }
    return true;
}

void child_stop(Child *child, double seconds) {
    if (child->guard > 0) {
        siginfo_t end;
        close_once(&child->input);
        for (double end_s = clock_seconds() + seconds;
             child->pid > 0 && !has_ended(child, &end) && clock_seconds() < end_s;)
            usleep(1000);
        kill(-child->guard, SIGKILL);
        if (child->pid > 0 && kill(child->pid, SIGKILL) == 0) // it may have left the group
            waitpid(child->pid, NULL, 0);
        waitpid(child->guard, NULL, 0);
        close_once(&child->output);
        close_once(&child->lifeline);
    }
    free(child->unsent.items);
    free(child->unread.items);
    *child = (Child){0};
}
