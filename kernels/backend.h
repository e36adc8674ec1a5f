// The one interface between the runtime and a kind of device. The CPU's table is linked in; CUDA's is
// exported by qlc-cuda.so as `qlc_backend`.
//
// A function that can fail gives NULL, or a message that lasts until the next call. Work on one stream
// runs in order, and may run at any time before a wait for it. One thread makes all calls for a device.
#ifndef QLC_KERNELS_BACKEND_H
#define QLC_KERNELS_BACKEND_H

#include "kernels/ops.h"

enum { BACKEND_VERSION = 4 };

typedef enum {
    STREAM_COMPUTE,
    STREAM_UPLOAD,
    STREAM_DOWNLOAD,
    STREAM_COLLECTIVE,
    STREAM_DEQUANTIZE,
    STREAM_COUNT
} Stream;
typedef enum { SPACE_DEVICE, SPACE_PINNED, SPACE_COUNT } Space;

typedef struct {
    char name[256];
    int capability; // CUDA's major * 10 + minor; 0 for a CPU
    int processors;
    int64_t memory_bytes;
    double memory_bytes_per_s; // from the card's clock and bus width; 0 for a CPU
} DeviceInfo;

typedef struct Device Device;
typedef struct Event Event;

typedef struct {
    int version;
    // Takes no memory on the device. Fails when there is no such device.
    const char *(*describe)(int index, DeviceInfo *info);
    const char *(*open)(int index, Device **device);
    void (*close)(Device *device); // releases its memory and events too
    // At most once for each space; aligned to 256 bytes or more.
    const char *(*allocate)(Device *device, Space space, int64_t bytes, void **memory);
    // What this process holds now, the driver's share included, and what is still free.
    const char *(*measure)(Device *device, int64_t *used_bytes, int64_t *free_bytes);

    // The arguments have passed op_check.
    const char *(*launch)(Device *device, Stream stream, Op op, const Arguments *args);
    // Copies within a space, or between the two in either direction.
    const char *(*transfer)(Device *device, Stream stream, void *to, const void *from, int64_t bytes);

    const char *(*event_create)(Device *device, bool timed, Event **event);
    const char *(*record)(Device *device, Stream stream, Event *event);
    // Both wait for the event's latest record at the time of the call, and not at all if there is none.
    const char *(*stream_wait)(Device *device, Stream stream, Event *event);
    const char *(*host_wait)(Device *device, Event *event);
    const char *(*elapsed)(Device *device, Event *from, Event *to, double *seconds);
    const char *(*finish)(Device *device); // waits for every stream
    // For another library's work: gives a cudaStream_t or, once the stream has caught up, NULL.
    const char *(*lend_stream)(Device *device, Stream stream, void **handle);
    // Makes ready what `launch` would need for such arguments, and runs nothing. NULL where nothing is loaded
    // late.
    void (*preload)(Device *device, Op op, const Arguments *args);
} Backend;

#ifndef __cplusplus
extern const Backend CPU_BACKEND;

// Loads qlc-cuda.so from beside the running program, or gives NULL and the reason.
const Backend *backend_load_cuda(const char **reason);
#endif

#endif
