// Host memory that the device can read, write and copy at its own address.
#ifndef QLC_KERNELS_CUDA_PINNED_CUH
#define QLC_KERNELS_CUDA_PINNED_CUH

#include "kernels/cuda/launch.cuh"

struct Pinned {
    void *memory;
    size_t mapped_bytes; // 0 if CUDA allocated it
};

const char *pinned_allocate(Pinned &pinned, size_t bytes);
void pinned_free(Pinned &pinned); // which may be zeroed

#endif
