// matmul_nf4 as its Hopper kernel sees it: the division into jobs, and a block's shared memory.
#ifndef QLC_KERNELS_CUDA_MATMUL_NF4_PROBLEM_CUH
#define QLC_KERNELS_CUDA_MATMUL_NF4_PROBLEM_CUH

#include "kernels/cuda/nf4.cuh"
#include "kernels/cuda/shared_tile.cuh"
#include "kernels/cuda/sm90/boxes.cuh"
#include "kernels/parts.h"

namespace nf4_matmul {

using sm90::Barrier;

// A block makes TILE columns of ROWS rows of the result, in steps of DEPTH inner columns: first the wide
// steps, with W, and then those with the factor and the addend. The blocks of a cluster have the same rows.
constexpr int ROWS = 256, DEPTH = NF4_BLOCK, MULTIPLIERS = 2, TILE = MULTIPLIERS * DEPTH, CLUSTER = 2;
constexpr int GROUP = 4 * WARP, THREADS = (1 + MULTIPLIERS) * GROUP;
constexpr int SLOTS = 4, TURNS = GROUP / WARP / MULTIPLIERS, BLOCK_CODE_BYTES = NF4_BLOCK / 2,
              STORE_ROWS = 32;
constexpr int LEAST_WIDE_STEPS = ROWS / STORE_ROWS; // which hide the stores of the job before

using Rows = SharedTile<ROWS, DEPTH>;
using Square = SharedTile<DEPTH, DEPTH>;
using Staged = SharedTile<STORE_ROWS, DEPTH>;

struct Part {
    const uint8_t *scale_codes;
    const float *floats, *offset; // the groups' scales; with no codes, all three point at the scales
    int first_row, rows;
};

struct Job {
    int row, column;
};

struct Problem {
    CUtensorMap a, factor, addend, out, codes[MAX_PARTS];
    Part parts[MAX_PARTS]; // an absent one starts at W's end
    float levels[NF4_LEVELS];
    const void *bias;
    int columns, row_blocks;
    int float_shift; // from a block to its float: 0 unless the scales are coded
    int steps, wide_steps, narrow_columns, addend_steps;
    int jobs, down, across, band;

    // Clusters that run together share a band of `band` tiles of rows, which then stays in the cache.
    DEVICE Job job(int number) const {
        int top = number / (band * across) * band, height = min(band, down - top),
            within = number - top * across;
        return {(top + within % height) * ROWS,
                (within / height * CLUSTER + (int)blockIdx.x % CLUSTER) * TILE};
    }

    DEVICE int part_of(int weight_row) const {
        return (weight_row >= parts[1].first_row) + (weight_row >= parts[2].first_row);
    }
};

DEVICE int first_job() {
    return blockIdx.x / CLUSTER;
}

DEVICE int job_stride() {
    return gridDim.x / CLUSTER;
}

struct Memory {
    struct {
        char rows[Rows::BYTES], weights[MULTIPLIERS][Square::BYTES];
    } slots[SLOTS];
    char staged[MULTIPLIERS][2][Staged::BYTES];
    char codes[GROUP / WARP][2][DEPTH * BLOCK_CODE_BYTES];
    float scale_levels[256];
    Barrier filled[SLOTS], released[SLOTS], fetched[GROUP / WARP][2];
};

} // namespace nf4_matmul

#endif
