// Adds up a sweep's sums. A thread takes what one lane held of a fragment.
#include "kernels/cuda/narrow/sums.cuh"

#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/generation/overlap.cuh"

constexpr int THREADS = Sums::SQUARES_IN_BLOCK * SQUARE_VECTORS;

static __global__ void __launch_bounds__(THREADS) add_up_kernel(const __grid_constant__ Sums sums) {
    int index = 0, first_block = 0;
    while ((int)blockIdx.x >= sums.results[index].end_block)
        first_block = sums.results[index++].end_block;
    const Sums::Result &result = sums.results[index];
    int vector = (blockIdx.x - first_block) * THREADS + threadIdx.x, start = vector / SQUARE_VECTORS * 16;
    if (start >= result.length)
        return;
    bool adds = result.dtype == DTYPE_F32;
    int64_t places[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        int down = fragment_row(i / 2), across = vector / WARP % 2 * 8 + lane_column() + i % 2;
        int along = start + (adds ? across : down), rank = adds ? down : across;
        places[i] = along < result.length && rank < result.ranks
                        ? along * result.long_stride + rank * result.rank_stride
                        : -1;
    }
    await_earlier();
    admit_next();
    float old[4], total[4] = {};
    UNROLLED for (int i = 0; i < 4; i++) old[i] =
        adds && places[i] >= 0 ? ((float *)result.data)[places[i]] : 0;
    constexpr int BATCH = 16; // of loads in flight
    for (int first = 0; first < result.terms; first += BATCH) {
        float4 terms[BATCH];
        UNROLLED for (int i = 0; i < BATCH; i++) {
            terms[i] = first + i < result.terms
                           ? __ldcg(result.squares + (first + i) * result.step * SQUARE_VECTORS + vector)
                           : float4{};
        }
        UNROLLED for (const float4 &term : terms) total[0] += term.x, total[1] += term.y, total[2] += term.z,
            total[3] += term.w;
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        if (places[i] < 0)
            continue;
        if (adds)
            ((float *)result.data)[places[i]] = old[i] + total[i];
        else if (result.dtype == DTYPE_BF16)
            ((bf16 *)result.data)[places[i]] = sums.alpha * total[i];
        else
            ((f16 *)result.data)[places[i]] = sums.alpha * total[i];
    }
}

const char *add_up(const Sums &sums, const Launch &launch) {
    return sums.count ? launch_overlapping<add_up_kernel>(launch, sums.blocks(), THREADS, 0, sums) : nullptr;
}
