// Chooses the tiles of decode_linear's second kernel.
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/generation/linear_tiles.cuh"

namespace generation {
namespace {

template <class T> const char *multiply_as(const decode_linear_args &op, int slices, const Launch &launch) {
    int64_t tokens = op.x.rows;
    auto in = [&](auto tiles) {
        return multiply_in<T, decltype(tiles)>(op, slices, launch.processors, launch);
    };
    if (attention::hopper_available(launch))
        return tokens <= 8    ? in(Tiling<GroupSums, EngineFeed, Stages<8, 16, 2, 6>, 80>())
               : tokens <= 32 ? in(Tiling<GroupSums, EngineFeed, Stages<32, 16, 2, 6>, 80>())
               : tokens <= 64 ? in(Tiling<GroupSums, EngineFeed, Stages<64, 16, 2, 5>, 128>())
                              : in(Tiling<GroupSums, EngineFeed, Stages<128, 16, 2, 3>, 128>());
    if (launch.shared_bytes_limit < VOLTA_SHARED_BYTES)
        return in(Tiling<WarpSums, ThreadFeed, Stages<16, 8, 2, 2>, 128>());
    return tokens <= 16 ? in(Tiling<WarpSums, ThreadFeed, Stages<16, 8, 2, 4>, 128>())
                        : in(Tiling<WarpSums, ThreadFeed, Stages<64, 8, 2, 2>, 128>());
}

} // namespace

const char *multiply(const decode_linear_args &op, int slices, const Launch &launch) {
    return op.x.dtype == DTYPE_BF16 ? multiply_as<bf16>(op, slices, launch)
                                    : multiply_as<f16>(op, slices, launch);
}

} // namespace generation
