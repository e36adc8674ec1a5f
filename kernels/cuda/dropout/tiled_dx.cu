// dropout_matmul_dx on tensor cores, as dx^T = w^T dy^T for each site. A block keeps 128 columns of w in
// shared memory and streams down the rows of dy and keys. A warp takes one patch of each tile of dx, and
// masks each site's product in fp32 before adding it.
#include "kernels/cuda/dropout/tiles.cuh"

namespace {

constexpr int THREADS = PATCHES_DOWN * PATCHES_ACROSS * WARP, BLOCKS_PER_PROCESSOR = 2;

// Shared memory holds a WeightTile for each slice of each site, and then the ring. A stage is a KeyTile and
// then a NarrowTile for each slice of each site.
template <class T> using WeightTile = Tile<T, SLICE, TILE_COLUMNS>;

struct SharedSizes {
    int64_t weight_bytes, stage_bytes;

    explicit SharedSizes(const dropout_matmul_dx_args &op) {
        int64_t slices = op.sites->count * divide_up(op.w.rows / op.sites->count, SLICE);
        weight_bytes = slices * sizeof(WeightTile<bf16>);
        stage_bytes = sizeof(KeyTile) + slices * sizeof(NarrowTile<bf16>);
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    dx_kernel(View<T> dy, View<T> w, View<T> dx, Masks masks, Pipeline pipeline) {
    extern __shared__ uint4 shared[];
    using Patch = TransposedPatch<T>;
    Lane lane;
    int slices = (masks.rank + SLICE - 1) / SLICE, warp = threadIdx.x / WARP,
        top = warp / PATCHES_ACROSS * PATCH_ROWS;
    uint32_t pack = warp % PATCHES_ACROSS * PATCH_PACKS + lane.group, in_row = blockIdx.x * TILE_PACKS + pack;
    auto *weights = (WeightTile<T> *)shared;
    for (int site = 0; site < masks.site_count; site++) {
        w.rows = (site + 1) * masks.rank;
        for (int slice = 0; slice < slices; slice++)
            weights[site * slices + slice].fetch(w, site * masks.rank + slice * SLICE,
                                                 (int64_t)blockIdx.x * TILE_COLUMNS, threadIdx.x, THREADS);
    }

    auto dy_tiles = [](void *stage) { return (NarrowTile<T> *)((KeyTile *)stage + 1); };
    auto fetch = [&](int64_t tile, void *stage) {
        constexpr int HALF = THREADS / 2; // one fetches the keys, and they take turns at the slices
        ((KeyTile *)stage)->fetch(masks.keys, tile * TILE_ROWS, threadIdx.x ^ HALF);
        for (int i = threadIdx.x / HALF; i < masks.site_count * slices; i += 2) {
            int site = (i >= slices) + (i >= 2 * slices);
            dy_tiles(stage)[i].fetch(dy.slice(site * masks.rank, masks.rank), tile * TILE_ROWS,
                                     (i - site * slices) * SLICE, threadIdx.x % HALF, HALF);
        }
    };
    auto use = [&](int64_t tile, void *stage) {
        Floats totals[4] = {};
        for (int site = 0; site < masks.site_count; site++) {
            float sums[2][4][4] = {};
#pragma unroll 1
            for (int i = site * slices; i < (site + 1) * slices; i++) {
                Patch patch(lane, [&](int row) { return weights[i].at(row, pack); });
                uint4 quarters = load_quarters<false>(dy_tiles(stage)[i], top, lane);
                patch.multiply_into(sums[0], quarters.x, quarters.z);
                patch.multiply_into(sums[1], quarters.y, quarters.w);
            }
            UNROLLED for (int which = 0; which < 4; which++) {
                uint2 key = ((KeyTile *)stage)->keys[top + Patch::row(lane, which)];
                masks.add_kept(totals[which], Patch::result(sums[which / 2], which % 2), masks.site(site),
                               key, in_row);
            }
        }
        UNROLLED for (int which = 0; which < 4; which++) {
            int64_t row = tile * TILE_ROWS + top + Patch::row(lane, which);
            if (row < dx.rows)
                dx.store(row, (int64_t)in_row * PACK, totals[which]);
        }
    };
    pipeline.run(weights + masks.site_count * slices, fetch, use);
}

template <class T> const char *product(const dropout_matmul_dx_args &op, const Launch &launch) {
    SharedSizes sizes(op);
    int64_t room_bytes = std::max(launch.shared_bytes_limit / BLOCKS_PER_PROCESSOR - sizes.weight_bytes,
                                  2 * sizes.stage_bytes);
    dim3 grid(divide_up(op.dx.columns, TILE_COLUMNS));
    Pipeline pipeline = plan_pipeline(grid.x, divide_up(op.dx.rows, TILE_ROWS),
                                      BLOCKS_PER_PROCESSOR * launch.processors * tune("TUNE_SLOTS", 1),
                                      INT64_MAX, sizes.stage_bytes, room_bytes);
    grid.z = pipeline.splits;
    return launch_with_shared(launch, dx_kernel<T>, grid, THREADS, sizes.weight_bytes + pipeline.ring_bytes(),
                              view<T>(op.dy), view<T>(op.w), view<T>(op.dx), Masks(op, op.w.rows), pipeline);
}

} // namespace

bool tiled_dropout_matmul_dx_fits(const dropout_matmul_dx_args &op, const Launch &launch) {
    SharedSizes sizes(op);
    return sizes.weight_bytes + 2 * sizes.stage_bytes <= launch.shared_bytes_limit;
}

const char *tiled_dropout_matmul_dx(const dropout_matmul_dx_args &op, const Launch &launch) {
    return op.dx.dtype == DTYPE_BF16 ? product<bf16>(op, launch) : product<f16>(op, launch);
}
