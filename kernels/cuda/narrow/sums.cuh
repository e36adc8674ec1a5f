// The sums that a sweep's blocks leave in scratch: squares of 16 x 16, as their two fragments lie in a warp.
#ifndef QLC_KERNELS_CUDA_NARROW_SUMS_CUH
#define QLC_KERNELS_CUDA_NARROW_SUMS_CUH

#include "kernels/cuda/values.cuh"
#include "kernels/narrow.h"

constexpr int SLICE_RANKS = 16, MAX_SLICES = 3, SQUARE_VECTORS = 2 * WARP, SQUARE_BYTES = 16 * SQUARE_VECTORS;

struct Sums {
    static constexpr int SQUARES_IN_BLOCK = 2;

    // A result with a long side and up to 16 ranks, which has `terms` runs of squares, `step` squares apart.
    struct Result {
        const float4 *squares;
        void *data;
        int64_t long_stride, rank_stride;
        int length, ranks, terms, step, end_block;
        Dtype dtype; // f32 is added to, and has the ranks down a square; another is written, and has them
                     // across
    };

    float alpha;
    int count = 0;
    Result results[MAX_NARROW_PARTS * 2 * MAX_SHARED_RANK / SLICE_RANKS] = {};

    explicit Sums(float alpha) : alpha(alpha) {}

    void add(const Tensor &t, bool tall, const float4 *squares, int terms, int step) {
        int length = (int)(tall ? t.rows : t.columns);
        results[count] = {squares,
                          t.data,
                          tall ? t.stride : 1,
                          tall ? 1 : t.stride,
                          length,
                          (int)(tall ? t.columns : t.rows),
                          terms,
                          step,
                          blocks() + (int)divide_up(length, 16 * SQUARES_IN_BLOCK),
                          t.dtype};
        count++;
    }

    int blocks() const {
        return count ? results[count - 1].end_block : 0;
    }
};

const char *add_up(const Sums &sums, const Launch &launch);

#endif
