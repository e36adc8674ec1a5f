// The Backend table for NVIDIA GPUs, and the module's only export.
#include "kernels/backend.h"

#include <stdlib.h>

#include <algorithm>

#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/pinned.cuh"
#include "kernels/cuda/usage.cuh"

struct Event {
    cudaEvent_t handle;
    Event *next;
};

struct Device {
    Launch launch; // all but its stream
    cudaStream_t streams[STREAM_COUNT];
    bool decoding[STREAM_COUNT];
    void *memory[SPACE_COUNT];
    Pinned pinned;
    Event *events;
    Usage usage;
};

static const char *describe(int index, DeviceInfo *info) {
    cudaDeviceProp properties;
    int memory_clock_khz;
    CUDA_TRY(cudaGetDeviceProperties(&properties, index));
    CUDA_TRY(cudaDeviceGetAttribute(&memory_clock_khz, cudaDevAttrMemoryClockRate, index));
    snprintf(info->name, sizeof info->name, "%s", properties.name);
    info->capability = properties.major * 10 + properties.minor;
    info->processors = properties.multiProcessorCount;
    info->memory_bytes = (int64_t)properties.totalGlobalMem;
    info->memory_bytes_per_s =
        2e3 * memory_clock_khz * properties.memoryBusWidth / 8; // two transfers a cycle
    return nullptr;
}

// Failures are ignored: the device may already have reported one, and there is nothing else to release.
static void close_device(Device *device) {
    if (!device)
        return;
    for (cudaStream_t stream : device->streams) {
        if (stream) {
            cudaStreamSynchronize(stream);
            cudaStreamDestroy(stream);
        }
    }
    while (Event *event = device->events) {
        device->events = event->next;
        cudaEventDestroy(event->handle);
        free(event);
    }
    if (device->memory[SPACE_DEVICE])
        cudaFree(device->memory[SPACE_DEVICE]);
    pinned_free(device->pinned);
    matmul_close(device->launch.matmul);
    usage_close(device->usage);
    free(device);
}

static __global__ void probe() {}

// Code for an older card keeps to that card's shared memory, so that a newer one can stand in for it.
static const char *describe_code(const DeviceInfo &info, int index, Launch &launch) {
    cudaFuncAttributes code;
    cudaError_t status = cudaFuncGetAttributes(&code, probe);
    if (status != cudaSuccess && info.capability < TURING && CUDART_VERSION >= 13000)
        return failure_message(info.name,
                               "CUDA 13 cannot build for this card; use make NVCC=PATH with CUDA 12's nvcc");
    TRY(cuda_failure(status, "loading the kernels"));
    int &limit = launch.shared_bytes_limit;
    CUDA_TRY(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
    if (code.ptxVersion < AMPERE)
        limit = std::min(limit, code.ptxVersion < TURING ? VOLTA_SHARED_BYTES : TURING_SHARED_BYTES);
    launch.capability = code.ptxVersion;
    return nullptr;
}

static const char *start(Device *device, int index) {
    DeviceInfo info;
    TRY(describe(index, &info));
    device->launch.processors = info.processors;
    usage_open(device->usage, index);
    CUDA_TRY(cudaSetDevice(index));
    TRY(usage_measure(device->usage));
    TRY(describe_code(info, index, device->launch));
    // Dequantizing takes what room the others leave, so that their short kernels do not queue behind it.
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        CUDA_TRY(cudaStreamCreateWithPriority(&device->streams[stream], cudaStreamNonBlocking,
                                              stream == STREAM_DEQUANTIZE ? 0 : -1));
    return matmul_open(&device->launch.matmul);
}

static const char *open_device(int index, Device **result) {
    Device *device = (Device *)calloc(1, sizeof(Device));
    const char *failure = device ? start(device, index) : "out of host memory";
    if (failure)
        close_device(device);
    *result = failure ? nullptr : device;
    return failure;
}

static const char *allocate(Device *device, Space space, int64_t bytes, void **memory) {
    if (device->memory[space])
        return "a space can be allocated only once";
    size_t size = bytes > 0 ? bytes : 1;
    if (space == SPACE_DEVICE) {
        CUDA_TRY(cudaMalloc(memory, size));
    } else {
        TRY(pinned_allocate(device->pinned, size));
        *memory = device->pinned.memory;
    }
    device->memory[space] = *memory;
    return nullptr;
}

static const char *measure(Device *device, int64_t *used_bytes, int64_t *free_bytes) {
    TRY(usage_measure(device->usage));
    *used_bytes = device->usage.used_bytes;
    *free_bytes = device->usage.free_bytes;
    return nullptr;
}

// op_check accepts an op with no scratch at all, as a CPU's plan may have it.
static bool lacks_scratch(Op op, const Arguments *args) {
    int last = OPS[op].operand_count - 1;
    return last >= 0 && OPS[op].operands[last].scratch &&
           args->operands[last].columns < op_scratch(op, args).least_bytes;
}

static const char *launch_op(Device *device, Stream stream, Op op, const Arguments *args) {
    if (lacks_scratch(op, args))
        return failure_message(OPS[op].name, "a GPU needs more scratch");
    Launch launch = device->launch;
    launch.stream = device->streams[stream];
    launch.follows_decoding = device->decoding[stream];
    device->decoding[stream] =
        (op == OP_decode_linear || op == OP_decode_attention) && args->operands[0].rows > 0;
    switch (op) {
#define OP(name, ...)                                                                                        \
    case OP_##name:                                                                                          \
        TRY(cuda_##name(args->name, launch));                                                                \
        return cuda_failure(cudaGetLastError(), #name);
#define RUNTIME_OP(...)
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP
    default:
        return "this op has no kernel";
    }
}

// A launch that is captured loads its kernels as any other does. One that fails will say so if a step makes
// it.
static void preload(Device *device, Op op, const Arguments *args) {
    cudaStream_t stream = device->streams[STREAM_COMPUTE];
    cudaGraph_t graph = nullptr;
    if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
        launch_op(device, STREAM_COMPUTE, op, args);
        if (cudaStreamEndCapture(stream, &graph) == cudaSuccess)
            cudaGraphDestroy(graph);
    }
    cudaGetLastError();
}

static const char *transfer(Device *device, Stream stream, void *to, const void *from, int64_t bytes) {
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device->streams[stream]));
    return nullptr;
}

static const char *event_create(Device *device, bool timed, Event **event) {
    cudaEvent_t handle;
    CUDA_TRY(cudaEventCreateWithFlags(&handle, timed ? cudaEventDefault : cudaEventDisableTiming));
    *event = (Event *)malloc(sizeof(Event));
    if (!*event) {
        cudaEventDestroy(handle);
        return "out of host memory";
    }
    **event = {handle, device->events};
    device->events = *event;
    return nullptr;
}

static const char *record(Device *device, Stream stream, Event *event) {
    CUDA_TRY(cudaEventRecord(event->handle, device->streams[stream]));
    return nullptr;
}

static const char *stream_wait(Device *device, Stream stream, Event *event) {
    CUDA_TRY(cudaStreamWaitEvent(device->streams[stream], event->handle));
    return nullptr;
}

static const char *host_wait(Device *, Event *event) {
    CUDA_TRY(cudaEventSynchronize(event->handle));
    return nullptr;
}

static const char *elapsed(Device *, Event *from, Event *to, double *seconds) {
    float milliseconds;
    CUDA_TRY(cudaEventElapsedTime(&milliseconds, from->handle, to->handle));
    *seconds = milliseconds / 1e3;
    return nullptr;
}

static const char *finish(Device *device) {
    for (cudaStream_t stream : device->streams)
        CUDA_TRY(cudaStreamSynchronize(stream));
    return nullptr;
}

static const char *lend_stream(Device *device, Stream stream, void **handle) {
    *handle = device->streams[stream];
    return nullptr;
}

extern "C" __attribute__((visibility("default"))) const Backend qlc_backend = {
    BACKEND_VERSION, describe, open_device, close_device, allocate, measure, launch_op,   transfer,
    event_create,    record,   stream_wait, host_wait,    elapsed,  finish,  lend_stream, preload,
};
