// Weights are dequantized into shared memory, once for every ROWS rows, and never reach the device's memory.
// A cluster of blocks stays on its processors and takes every so many jobs.
#include "kernels/cuda/matmul_nf4/hopper.cuh"

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/matmul_nf4/loader.cuh"
#include "kernels/cuda/matmul_nf4/multiplier.cuh"
#include "kernels/cuda/sm90/target.cuh"
#include "kernels/cuda/sm90/tensor_maps.cuh"

namespace nf4_matmul {
namespace {

constexpr int64_t CACHED_BYTES = 20 << 20, LEAST_BAND = 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int LOADER_REGISTERS = 88, MULTIPLIER_REGISTERS = 208;

DEVICE void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

DEVICE void prepare(const Problem &problem, Memory &memory) {
    int thread = threadIdx.x;
    if (thread < 256)
        memory.scale_levels[thread] = scale_level(thread);
    if (thread == THREADS - 1) {
        for (int slot = 0; slot < SLOTS; slot++) {
            memory.filled[slot].initialize(MULTIPLIERS);
            memory.released[slot].initialize(CLUSTER * MULTIPLIERS * GROUP / WARP);
        }
        for (auto &of_warp : memory.fetched)
            for (Barrier &fetched : of_warp)
                fetched.initialize(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    meet_cluster();
}

template <class Worker> DEVICE void run_jobs(const Problem &problem, Worker &worker) {
    ROLLED for (int number = first_job(); number < problem.jobs; number += job_stride())
        worker.run(problem.job(number));
    worker.finish();
}

#endif

template <class T, bool TRANSPOSE>
__global__ void IN_CLUSTERS(CLUSTER) __launch_bounds__(THREADS, 1)
    kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char nf4_memory[]; // the swizzle repeats every 1,024 bytes
    Memory &memory = *(Memory *)nf4_memory;
    prepare(problem, memory);
    await_earlier();
    admit_next();
    int group = uniform(threadIdx.x / GROUP);
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
        Loader<T, TRANSPOSE> loader(problem, memory);
        run_jobs(problem, loader);
        meet_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
        Multiplier<T, TRANSPOSE> multiplier(problem, memory, group - 1);
        run_jobs(problem, multiplier);
        meet_cluster(); // the other blocks may still signal this one
    }
#endif
}

// A lone row's stride may be anything.
const char *make_map(Tensor tensor, int box_rows, CUtensorMap &map) {
    if (tensor.rows == 1)
        tensor.stride = divide_up(tensor.columns, PACK) * PACK;
    return tensor.columns ? sm90::make_byte_map(tensor, box_rows, PANEL_ROW_BYTES, map) : nullptr;
}

const char *describe_weights(const matmul_nf4_args &op, Problem &problem) {
    bool coded = op.offset0.columns > 0;
    problem.float_shift = coded ? __builtin_ctz(NF4_GROUP) : 0;
    for (int index = 0, top = 0; index < MAX_PARTS; top += problem.parts[index++].rows) {
        dequantize_nf4_args part = nf4_part(&op, index);
        int64_t row_bytes = part.out.columns / 2;
        problem.parts[index] = {
            (const uint8_t *)part.scales.data, (const float *)(coded ? part.group_scales : part.scales).data,
            (const float *)(coded ? part.offset : part.scales).data, top, (int)part.out.rows};
        problem.row_blocks = (int)part.out.columns / NF4_BLOCK;
        if (part.out.rows)
            TRY(sm90::make_byte_map({part.codes.data, part.out.rows, row_bytes, row_bytes, DTYPE_U8}, DEPTH,
                                    BLOCK_CODE_BYTES, problem.codes[index]));
    }
    for (int code = 0; code < NF4_LEVELS; code++)
        problem.levels[code] = four_bit_level(op.fp4 ? LEVELS_FP4 : LEVELS_NF4, code);
    return nullptr;
}

const char *describe(const matmul_nf4_args &op, Problem &problem) {
    bool adds = op.addend.columns > 0 && !repeats_row(op.addend);
    problem.bias = op.addend.columns > 0 && !adds ? op.addend.data : nullptr;
    problem.columns = (int)op.out.columns;
    problem.wide_steps = (int)nf4_wide_columns(&op) / DEPTH;
    problem.narrow_columns = (int)nf4_narrow_columns(&op);
    problem.addend_steps = adds ? MULTIPLIERS : 0;
    problem.steps = (int)divide_up(op.a.columns, DEPTH) + problem.addend_steps;
    problem.down = (int)divide_up(op.out.rows, ROWS);
    problem.across = (int)divide_up(op.out.columns, CLUSTER * TILE);
    problem.jobs = problem.down * problem.across;
    problem.band = (int)std::max(LEAST_BAND, CACHED_BYTES / (ROWS * op.a.columns * 2));
    TRY(make_map(op.a, ROWS / CLUSTER / MULTIPLIERS, problem.a));
    TRY(make_map(op.factor, DEPTH, problem.factor));
    TRY(make_map(adds ? op.addend : Tensor{}, ROWS, problem.addend));
    TRY(make_map(op.out, STORE_ROWS, problem.out));
    return describe_weights(op, problem);
}

template <class T> const char *launch_jobs(const matmul_nf4_args &op, const Launch &launch) {
    Problem problem = {};
    TRY(describe(op, problem));
    int64_t waves = divide_up(problem.jobs, launch.processors / CLUSTER);
    auto chosen = op.transpose ? kernel<T, true> : kernel<T, false>;
    CUDA_TRY(cudaFuncSetAttribute(chosen, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory)));
    return launch_early(launch, chosen,
                        {dim3(divide_up(problem.jobs, waves) * CLUSTER), THREADS, sizeof(Memory)}, problem);
}

} // namespace

bool hopper_takes(const matmul_nf4_args &op, const Launch &launch) {
    bool suits = sm90::available(launch) && op.a.dtype != DTYPE_F32 &&
                 nf4_wide_columns(&op) >= LEAST_WIDE_STEPS * DEPTH && !repeats_row(op.a) &&
                 !repeats_row(op.factor);
    for (const Tensor &tensor : {op.a, op.factor, op.addend, op.out})
        suits &= rows_aligned(tensor);
    for (int index = 0; index < MAX_PARTS; index++)
        suits &= rows_aligned(nf4_part(&op, index).codes);
    return suits;
}

const char *hopper_multiply(const matmul_nf4_args &op, const Launch &launch) {
    return op.a.dtype == DTYPE_BF16 ? launch_jobs<bf16>(op, launch) : launch_jobs<f16>(op, launch);
}

} // namespace nf4_matmul
