// The CPU as a device. Work runs at once, on the caller's thread and OpenMP's.
//
// With QLC_DELAY_ASYNC=1, work on the upload and download streams is queued instead, and runs only when
// something waits for it. That is as late as a GPU might run it, so a missing wait gives a wrong result.
#include "kernels/backend.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/kernels.h"
#include "kernels/recurrent/sequences.h"

enum { LINE_BYTES = 256 };
static const char OUT_OF_MEMORY[] = "the system has no memory left";
static const char NO_MEMINFO[] = "/proc/meminfo does not give MemTotal and MemAvailable";

// The point at which a stream has done this many jobs.
typedef struct {
    Stream stream;
    int64_t jobs;
} Mark;

struct Event {
    Mark mark;
    double time_s;
    Event *next;
};

typedef struct Job {
    enum { JOB_LAUNCH, JOB_TRANSFER, JOB_RECORD, JOB_WAIT } kind;
    union {
        struct {
            Op op;
            Arguments args;
        } launch;
        struct {
            void *to;
            const void *from;
            int64_t bytes;
        } transfer;
        Event *recorded;
        Mark awaited;
    };
    struct Job *next;
} Job;

typedef struct {
    Job *first, *last;
    int64_t queued, done;
} Queue;

struct Device {
    bool delaying;
    Queue queues[STREAM_COUNT];
    Event *events;
    struct {
        void *start;
        size_t bytes;
    } mappings[SPACE_COUNT];
};

static bool fits_cache(const Tensor *segments, int64_t rows, int64_t slots, int64_t slot_rows) {
    for (int64_t index = 0; index < segments->rows; index++) {
        Segment segment = segment_numbered(segments, index);
        if (segment.parent >= 0 || segment.key_start / slot_rows >= slots)
            return false;
    }
    return segments_are_sound(segments, rows, INT32_MAX, SKIPPED_KEYS);
}

static bool has_sound_data(Op op, const Arguments *args) {
    int operand = op_operand_named(op, "segments");
    if (operand < 0)
        return true;
    const Tensor *segments = &args->operands[operand];
    int64_t rows = args->operands[0].rows;
    if (op == OP_convolution && args->convolution.cache.columns)
        return fits_cache(segments, rows, args->convolution.cache.rows / (MAX_TAPS - 1),
                          args->convolution.slot_rows);
    if (op == OP_delta_rule && args->delta_rule.cache.columns)
        return fits_cache(segments, rows, args->delta_rule.cache.rows, args->delta_rule.slot_rows);
    int keys = op_operand_named(op, "k");
    return keys < 0 ? segments_are_sound(segments, rows, rows, NO_LEEWAY)
                    : segments_are_sound(segments, rows, args->operands[keys].rows,
                                         NO_QUERIES | (op == OP_attention ? SKIPPED_KEYS : NO_LEEWAY));
}

static const char *run_kernel(Op op, const Arguments *args) {
    if (!has_sound_data(op, args))
        return "the segments do not cover the rows in order";
    if (op_is(op, CPU_SCRATCH) &&
        args->operands[OPS[op].operand_count - 1].columns < op_scratch(op, args).least_bytes)
        return "the op needs more scratch";
    switch (op) {
#define OP(name, ...)                                                                                        \
    case OP_##name:                                                                                          \
        cpu_##name(&args->name);                                                                             \
        return NULL;
#define RUNTIME_OP(...)
#include "kernels/ops.def"
    default:
        return "the op has no kernel";
    }
}

static const char *run_until(Device *device, Mark mark);

static const char *run_job(Device *device, const Job *job) {
    switch (job->kind) {
    case JOB_LAUNCH:
        return run_kernel(job->launch.op, &job->launch.args);
    case JOB_TRANSFER:
        if (job->transfer.bytes > 0)
            memcpy(job->transfer.to, job->transfer.from, job->transfer.bytes);
        return NULL;
    case JOB_RECORD:
        job->recorded->time_s = omp_get_wtime();
        return NULL;
    default:
        return run_until(device, job->awaited);
    }
}

// A job waits only for jobs submitted before it, so the recursion ends.
static const char *run_until(Device *device, Mark mark) {
    Queue *queue = &device->queues[mark.stream];
    const char *failure = NULL;
    while (!failure && queue->first && queue->done < mark.jobs) {
        Job *job = queue->first;
        queue->first = job->next;
        queue->done++;
        failure = run_job(device, job);
        free(job);
    }
    return failure;
}

static const char *submit(Device *device, Stream stream, const Job *job) {
    if (!device->delaying || stream == STREAM_COMPUTE)
        return run_job(device, job);
    Job *copy = malloc(sizeof *copy);
    if (!copy)
        return OUT_OF_MEMORY;
    *copy = *job;
    Queue *queue = &device->queues[stream];
    *(queue->first ? &queue->last->next : &queue->first) = copy;
    queue->last = copy;
    queue->queued++;
    return NULL;
}

// Every index names the same processors, which CPU ranks share.
static const char *describe(int index, DeviceInfo *info) {
    HostMemory memory;
    if (!host_memory_read("/proc", &memory))
        return NO_MEMINFO;
    *info =
        (DeviceInfo){.name = "CPU", .processors = omp_get_max_threads(), .memory_bytes = memory.total_bytes};
    return index < 0 ? "there is no such CPU" : NULL;
}

static const char *open_device(int index, Device **device) {
    DeviceInfo info;
    const char *failure = describe(index, &info), *delay = getenv("QLC_DELAY_ASYNC");
    if (failure)
        return failure;
    *device = calloc(1, sizeof **device);
    if (!*device)
        return OUT_OF_MEMORY;
    (*device)->delaying = delay && strcmp(delay, "1") == 0;
    return NULL;
}

static void close_device(Device *device) {
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        for (Job *job = device->queues[stream].first, *next; job; job = next) {
            next = job->next;
            free(job);
        }
    for (Event *event = device->events, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    for (int space = 0; space < SPACE_COUNT; space++)
        if (device->mappings[space].start)
            munmap(device->mappings[space].start, device->mappings[space].bytes);
    free(device);
}

static const char *allocate(Device *device, Space space, int64_t bytes, void **memory) {
    if (device->mappings[space].start)
        return "this space is allocated already";
    size_t length = bytes ? (size_t)bytes : 1; // mmap refuses an empty mapping
    // Populated, so that a shortage shows now and not at the step with the longest example.
    void *start =
        mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (start == MAP_FAILED)
        return "the system refused that much memory";
    if (getenv("QLC_POISON_MEMORY")) // a GPU promises no zeros, so tests must not get them
        memset(start, 0xFF, length);
    *memory = device->mappings[space].start = start;
    device->mappings[space].bytes = length;
    return NULL;
}

// Pages of files are left out of what is used, because the system can take them back.
static const char *measure(Device *device, int64_t *used_bytes, int64_t *free_bytes) {
    (void)device;
    FILE *file = fopen("/proc/self/statm", "re");
    char line[LINE_BYTES], *text = file ? fgets(line, sizeof line, file) : NULL;
    if (file)
        fclose(file);
    if (!text)
        return "/proc/self/statm cannot be read";
    enum { MAPPED, RESIDENT, FROM_FILES, FIELDS };
    int64_t pages[FIELDS];
    for (int field = 0; field < FIELDS; field++)
        pages[field] = strtoll(text, &text, 10);
    *used_bytes = (pages[RESIDENT] - pages[FROM_FILES]) * sysconf(_SC_PAGESIZE);

    HostMemory memory;
    if (!host_memory_read("/proc", &memory))
        return NO_MEMINFO;
    *free_bytes = memory.free_bytes;
    return NULL;
}

static const char *launch(Device *device, Stream stream, Op op, const Arguments *args) {
    return submit(device, stream, &(Job){JOB_LAUNCH, .launch = {op, *args}});
}

static const char *transfer(Device *device, Stream stream, void *to, const void *from, int64_t bytes) {
    return submit(device, stream, &(Job){JOB_TRANSFER, .transfer = {to, from, bytes}});
}

static const char *event_create(Device *device, bool timed, Event **event) {
    (void)timed; // reading the clock costs next to nothing
    *event = calloc(1, sizeof **event);
    if (!*event)
        return OUT_OF_MEMORY;
    (*event)->next = device->events;
    device->events = *event;
    return NULL;
}

static Mark end_of(const Device *device, Stream stream) {
    return (Mark){stream, device->queues[stream].queued};
}

static const char *record(Device *device, Stream stream, Event *event) {
    const char *failure = submit(device, stream, &(Job){JOB_RECORD, .recorded = event});
    event->mark = end_of(device, stream);
    return failure;
}

static const char *stream_wait(Device *device, Stream stream, Event *event) {
    return submit(device, stream, &(Job){JOB_WAIT, .awaited = event->mark});
}

static const char *host_wait(Device *device, Event *event) {
    return run_until(device, event->mark);
}

static const char *elapsed(Device *device, Event *from, Event *to, double *seconds) {
    const char *failure = host_wait(device, from);
    failure = failure ? failure : host_wait(device, to);
    *seconds = to->time_s - from->time_s;
    return failure;
}

static const char *finish(Device *device) {
    const char *failure = NULL;
    for (int stream = 0; stream < STREAM_COUNT && !failure; stream++)
        failure = run_until(device, end_of(device, (Stream)stream));
    return failure;
}

static const char *lend_stream(Device *device, Stream stream, void **handle) {
    *handle = NULL;
    return run_until(device, end_of(device, stream));
}

const Backend CPU_BACKEND = {
    .version = BACKEND_VERSION,
    .describe = describe,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .measure = measure,
    .launch = launch,
    .transfer = transfer,
    .event_create = event_create,
    .record = record,
    .stream_wait = stream_wait,
    .host_wait = host_wait,
    .elapsed = elapsed,
    .finish = finish,
    .lend_stream = lend_stream,
};
