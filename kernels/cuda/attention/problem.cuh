// One launch of attention, as its families of kernels see it.
//
// A block owns a tile of rows on one side, queries or keys, for one head, and steps over the rows of the
// other side that the tile meets. Forward and dq own queries; dk and dv own keys. Every output element is
// thus summed by one thread in a fixed order, at the price of computing the scores twice in backward.
// Only hopper_one_pass.cu avoids that.
#ifndef QLC_KERNELS_CUDA_ATTENTION_PROBLEM_CUH
#define QLC_KERNELS_CUDA_ATTENTION_PROBLEM_CUH

#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/random.h"

namespace attention {

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
// Where a running maximum starts. It is finite so that a row with nothing visible yet gives no NaN.
constexpr float LOWEST_SCORE = -1e30f;

enum Side { QUERIES, KEYS, SIDE_COUNT };

__host__ __device__ constexpr Side opposite(Side side) {
    return side == QUERIES ? KEYS : QUERIES;
}

// Rows of one segment, and how many steps they take for each head of the other side.
struct alignas(16) Tile {
    int segment, start, rows, steps;
};

// Lives in scratch, followed by its tiles, those with the most steps first.
struct alignas(16) TileList {
    int count;
    int jobs_taken; // by blocks that draw their own jobs

    __device__ Tile *tiles() {
        return reinterpret_cast<Tile *>(this + 1);
    }
};

// With these names both sides have the same backward: scores = own.scored other.scored^T, and the gradient
// of the probabilities is own.weighed other.weighed^T.
struct Operands {
    AnyView scored, weighed;                   // q and dout, or k and v
    AnyView scored_gradient, weighed_gradient; // dq and nothing, or dk and dv
    int heads;

    TileList *list = nullptr;
    int tile_rows = 0, step_rows = 0;
    int slots = 0;         // an upper bound on list->count
    int section_heads = 0; // jobs go through all tiles for this many heads at a time,
    int run_tiles = 1;     // and turn to the next of those after this many tiles, a power of two

    unsigned job_bound() const {
        return (unsigned)slots * heads;
    }
};

struct Dropout {
    View<uint32_t> keys;
    uint64_t site;
    uint32_t threshold;
    float gain; // of what is kept

    __host__ __device__ bool active() const {
        return keys.columns > 0;
    }

    // Bit i says whether the key numbered first + i is kept, for i below `count`, which is at most 32.
    __device__ uint32_t kept_run(int query, int head, int first, int count) const {
        const uint32_t *key = &keys.at(min(query, (int)keys.rows - 1));
        uint64_t bits = 0;
#pragma unroll 1
        for (int g = (first + count - 1) / 8; g >= first / 8; g--) {
            RandomBlock block = attention_dropout_block(site, key[0], key[1], head, g);
            uint32_t byte = 0;
            UNROLLED for (int i = 0; i < 8; i++) byte |= dropout_keeps(&block, i, threshold) << i;
            bits = bits << 8 | byte;
        }
        return bits >> first % 8;
    }
};

// What the jobs of backward in one pass add up between them, in fp32.
struct Sums {
    char *data[SIDE_COUNT];
    int *turns[SIDE_COUNT]; // how many jobs have added to each sum; the keys' follow the queries'
    int turn_count;
    int parts = 1; // jobs for one tile and head of keys. Each counts as a head, with a share of the group.
};

struct Problem {
    Operands sides[SIDE_COUNT];
    AnyView out;
    Tensor segments, lse;
    // Backward only, both [query heads, queries]: lse in base 2, and the sum of out * dout over a head.
    float *log_sums = nullptr, *deltas = nullptr;
    Sums sums = {};
    int head_size = 0;
    int group = 0;  // query heads for each key head
    int window = 0; // never 0: without one, it spans all keys
    float scale = 0, scale_log2 = 0;
    float cap = 0;
    Dropout dropout = {};

    __device__ int64_t statistic_index(int head, int query) const {
        return head * sides[QUERIES].scored.rows + query;
    }
};

template <typename Element> __device__ Element *element_at(const Tensor &tensor, int64_t row, int column) {
    return static_cast<Element *>(tensor.data) + row * tensor.stride + column;
}

// The rows of a side's tiles, and of their steps over the other side.
struct Tiling {
    int tile_rows, step_rows;
};

// Each enqueues the kernel that lists the tiles; backward's also fills log_sums and deltas, and clears the
// turns.
void prepare_forward(Problem &problem, int tile_rows, int step_rows, const Launch &launch);
void prepare_backward(Problem &problem, Tiling queries, Tiling keys, const Launch &launch);

// Any float type, head size and alignment.
const char *plain_forward(Problem &problem, const Launch &launch);
const char *plain_backward(Problem &problem, const Launch &launch);

// A type that the tensor cores take, rows aligned to 16 bytes and a positive scale.
constexpr int PORTABLE_FORWARD_HEAD_SIZE = 256, PORTABLE_BACKWARD_HEAD_SIZE = 128;
const char *portable_forward(Problem &problem, const Launch &launch);
const char *portable_backward(Problem &problem, const Launch &launch);

// The same, for wider heads than those.
const char *wide_forward(Problem &problem, const Launch &launch);
const char *wide_backward(Problem &problem, const Launch &launch);

} // namespace attention

#endif
