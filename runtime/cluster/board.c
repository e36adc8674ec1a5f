#include "runtime/cluster/board.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "runtime/cluster/environment.h"

// A path rather than a descriptor, since mpirun closes those. It leaves no file behind.
static const char BOARD_VARIABLE[] = "QLC_BOARD";

static bool is_rank;

static Board *map_board(int descriptor, Error *error) {
    off_t bytes = descriptor < 0 ? -1 : lseek(descriptor, 0, SEEK_END);
    void *memory =
        bytes < 0 ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory != MAP_FAILED)
        return memory;
    error_set(error, "a launcher and its ranks cannot share memory: %s", strerror(errno));
    return NULL;
}

Board *board_create(int32_t first_rank, int32_t count, Error *error) {
    int descriptor = memfd_create("qlrun", MFD_CLOEXEC);
    bool sized = descriptor >= 0 && ftruncate(descriptor, sizeof(Board) + count * sizeof(Pulse)) == 0;
    Board *board = map_board(sized ? descriptor : -1, error);
    if (!board)
        return NULL;
    board->first_rank = first_rank;
    board->count = count;
    variable_set(BOARD_VARIABLE, "/proc/%d/fd/%d", getpid(), descriptor);
    return board;
}

bool board_exists(void) {
    return is_rank || getenv(BOARD_VARIABLE);
}

Pulse *board_join(int32_t *rank, Error *error) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int descriptor = open(variable_text(BOARD_VARIABLE), O_RDWR | O_CLOEXEC);
    is_rank = true;
    unsetenv(BOARD_VARIABLE); // the programs that a rank starts are no ranks
    Board *board = map_board(descriptor, error);
    if (descriptor >= 0)
        close(descriptor);
    if (!board)
        return NULL;
    *rank = environment_own_rank();
    if (*rank < board->first_rank || *rank >= board->first_rank + board->count) {
        error_set(error, "this process has no rank; the mpirun on PATH must be Open MPI's");
        return NULL;
    }
    Pulse *pulse = &board->pulses[*rank - board->first_rank];
    pulse->pid = getpid();
    pulse_mark(pulse, RANK_WORKING);
    return pulse;
}

// Were it to exit, mpirun would kill the others first, and the launcher would blame one of those.
void pulse_fail(Pulse *pulse, ExitStatus status, const Error *error) {
    pulse->status = status;
    pulse->error = *error;
    pulse_mark(pulse, RANK_FAILED);
    for (;;)
        pause();
}

void pulse_finish(Pulse *pulse, ExitStatus status) {
    pulse->status = status;
    pulse_mark(pulse, RANK_FINISHED);
}
