// Two ways to divide work among threads: a thread for each cell of a matrix, and sums in a fixed order.
#ifndef QLC_KERNELS_CUDA_GRID_CUH
#define QLC_KERNELS_CUDA_GRID_CUH

#include "kernels/cuda/values.cuh"

constexpr int BLOCK_THREADS = 256, MAX_BLOCK_THREADS = 1024, MAX_GRID_HEIGHT = 65535;

// From sm_90 on, a kernel that launch_early() starts may begin before the one ahead of it has ended
// (programmatic dependent launch). It must call this before it writes anything, or reads what earlier kernels
// may have written.
DEVICE void await_earlier() {
    if constexpr (COMPILED_CAPABILITY >= HOPPER)
        asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every block has called this, or ended.
DEVICE void admit_next() {
    if constexpr (COMPILED_CAPABILITY >= HOPPER)
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

struct Geometry {
    dim3 grid, threads;
    int shared_bytes = 0;
    bool clustered = false; // each row of the grid is a cluster, which takes sm_90
};

template <class... Parameters, class... Values>
const char *launch_early(const Launch &launch, void (*kernel)(Parameters...), Geometry geometry,
                         const Values &...values) {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {geometry.grid.x, 1, 1};
    cudaLaunchConfig_t config = {
        geometry.grid, geometry.threads, (size_t)geometry.shared_bytes,
        launch.stream, attributes,       launch.capability >= HOPPER ? 1u + geometry.clustered : 0};
    CUDA_TRY(cudaLaunchKernelEx(&config, kernel, values...));
    return nullptr;
}

template <class Body>
__global__ void __launch_bounds__(BLOCK_THREADS)
    each_kernel(int64_t rows, int64_t columns, int step, Body body) {
    int64_t column = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * step;
    int64_t row = ((int64_t)blockIdx.z * gridDim.y + blockIdx.y) * blockDim.y + threadIdx.y;
    await_earlier();
    admit_next();
    if (row < rows && column < columns)
        body(row, column);
}

// Runs body(row, column) in a thread of its own for every row and every `step`th column.
template <class Body>
const char *for_each(const Launch &launch, int64_t rows, int64_t columns, int step, Body body) {
    if (rows == 0 || columns == 0)
        return nullptr;
    int64_t across = divide_up(columns, step);
    int width = BLOCK_THREADS; // halved until few threads are idle
    while (width > 1 && divide_up(across, width) * width > across + across / 8)
        width /= 2;
    width = across > WARP ? std::max(width, WARP) : width;
    int height = BLOCK_THREADS / width;
    int64_t down = divide_up(rows, height), layers = divide_up(down, MAX_GRID_HEIGHT);
    dim3 grid(divide_up(across, width), divide_up(down, layers), layers);
    return launch_early(launch, each_kernel<Body>, {grid, dim3(width, height)}, rows, columns, step, body);
}

template <class Body> const char *for_each_pack(const Launch &launch, const Tensor &shape, Body body) {
    return for_each(launch, shape.rows, shape.columns, PACK, body);
}

// Runs body(row, column, lane) in a whole warp for every cell.
template <class Body>
const char *for_each_in_warps(const Launch &launch, int64_t rows, int64_t columns, Body body) {
    if (rows == 0 || columns == 0)
        return nullptr;
    // Rows of WARP threads each make blocks exactly one warp wide.
    return for_each(launch, rows * columns, WARP, 1, [=] __device__(int64_t cell, int64_t lane) {
        body(cell / columns, cell % columns, (int)lane);
    });
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Maximum {
    DEVICE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

// Combines the values of each run of `lanes` lanes, and gives the result to all of them.
template <class T, class Combine> DEVICE T warp_reduce(T value, Combine combine, int lanes = WARP) {
    UNROLLED for (int distance = lanes / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The same over a one-dimensional block of whole warps. `neutral` leaves a value unchanged.
template <class T, class Combine> DEVICE T block_reduce(T value, Combine combine, T neutral) {
    __shared__ T of_warp[WARP];
    unsigned lane = threadIdx.x % WARP;
    value = warp_reduce(value, combine);
    if (lane == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < blockDim.x / WARP ? of_warp[lane] : neutral;
    __syncthreads();
    return warp_reduce(value, combine);
}

template <class T> DEVICE T block_sum(T value) {
    return block_reduce(value, Sum(), T(0));
}

// The sum of term(element) over the part of x that falls to this block, of a one-dimensional grid.
template <class Term> DEVICE double block_total(const View<float> &x, Term term) {
    int64_t row_packs = divide_up(x.columns, PACK), step = (int64_t)gridDim.x * blockDim.x;
    double total = 0;
    for (int64_t pack = blockIdx.x * blockDim.x + threadIdx.x; pack < x.rows * row_packs; pack += step) {
        Pack<float> values = x.load(pack / row_packs, pack % row_packs * PACK);
        decltype(term(0)) sum = 0;
        UNROLLED for (int i = 0; i < PACK; i++) sum += term(values[i]);
        total += sum;
    }
    return block_sum(total);
}

DEVICE double block_total(const View<float> &x) {
    return block_total(x, [](double value) { return value; });
}

// Launches a kernel that may take more dynamic shared memory than the default limit.
template <class... Parameters, class... Values>
const char *launch_with_shared(const Launch &launch, void (*kernel)(Parameters...), dim3 grid, dim3 threads,
                               int shared_bytes, Values... values) {
    if (shared_bytes > launch.shared_bytes_limit)
        return "a kernel needs more shared memory than the card has";
    CUDA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    kernel<<<grid, threads, shared_bytes, launch.stream>>>(values...);
    return nullptr;
}

#endif
