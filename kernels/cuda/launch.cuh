// What every CUDA op is given, and how it fails: each gives NULL, or a message that lasts until the next.
// An op only enqueues work. The backend checks for a failed launch once the op has returned.
#ifndef QLC_KERNELS_CUDA_LAUNCH_CUH
#define QLC_KERNELS_CUDA_LAUNCH_CUH

#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/ops.h"

struct MatmulLibrary;

// Compute capabilities, as major * 10 + minor.
constexpr int TURING = 75, AMPERE = 80, HOPPER = 90;

// For device code only. The host learns which of a build's targets was loaded from Launch::capability.
#ifdef __CUDA_ARCH__
constexpr int COMPILED_CAPABILITY = __CUDA_ARCH__ / 10;
#else
constexpr int COMPILED_CAPABILITY = AMPERE;
#endif
constexpr bool BEFORE_AMPERE = COMPILED_CAPABILITY < AMPERE;

// The shared memory that a block may have on a V100, on a T4, and on the least of the later cards.
constexpr int VOLTA_SHARED_BYTES = 96 << 10, TURING_SHARED_BYTES = 64 << 10, AMPERE_SHARED_BYTES = 99 << 10;

struct Launch {
    cudaStream_t stream;
    int capability; // that the loaded code was compiled for, which may be below the card's
    int processors;
    int shared_bytes_limit; // for one block, once cudaFuncSetAttribute has allowed it
    MatmulLibrary *matmul;
    bool follows_decoding; // the stream's last op was decode_linear or decode_attention, which write no
                           // weights
};

// So that a Hopper can test what other cards run.
inline bool portable_kernels_forced() {
    static const char *value = getenv("QLC_PORTABLE_KERNELS");
    return value && strcmp(value, "1") == 0;
}

#define OP(name, ...) const char *cuda_##name(const name##_args &op, const Launch &launch);
#define RUNTIME_OP(...)
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP

inline const char *failure_message(const char *call, const char *reason) {
    static thread_local char message[512];
    snprintf(message, sizeof message, "%.*s: %s", (int)strcspn(call, "("), call, reason);
    return message;
}

inline const char *cuda_failure(cudaError_t status, const char *call) {
    if (status == cudaSuccess)
        return nullptr;
    cudaGetLastError(); // or the next launch would be blamed for it
    return failure_message(call, cudaGetErrorString(status));
}

// Both return from the calling function if the call fails.
#define TRY(...)                                                                                             \
    do {                                                                                                     \
        if (const char *failure = (__VA_ARGS__))                                                             \
            return failure;                                                                                  \
    } while (0)
#define CUDA_TRY(...) TRY(cuda_failure((__VA_ARGS__), #__VA_ARGS__))

__host__ __device__ constexpr int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

// As a bias does.
inline bool repeats_row(const Tensor &tensor) {
    return tensor.rows > 1 && tensor.stride == 0;
}

// Whether every row starts on a 16-byte boundary. True of an absent operand.
inline bool rows_aligned(const Tensor &tensor) {
    return tensor.columns == 0 || ((uintptr_t)tensor.data % 16 == 0 &&
                                   (tensor.rows <= 1 || tensor.stride * dtype_bytes(tensor.dtype) % 16 == 0));
}

#endif
