// Chooses the tiles of decode_linear's `multiply`.
#include "kernels/cuda/generation/linear_tiles.cuh"
#include "kernels/cuda/sm90/target.cuh"

namespace generation {
namespace {

template <int TOKENS, int WARPS, int BLOCKS, int STAGES, int REGISTERS>
using OnHopper = Tiling<GroupSums, EngineFeed, Stages<TOKENS, WARPS, BLOCKS, STAGES>, REGISTERS>;

template <class T> const char *multiply_as(const decode_linear_args &op, const Launch &launch) {
    int64_t tokens = op.x.rows;
    auto in = [&](auto tiles) { return multiply_in<T, decltype(tiles)>(op, launch.processors, launch); };
    // Taller tiles multiply faster, but leave more to add up where they need splits to fill the card.
    bool tall = 2 * divide_up(op.out.columns, 256) * divide_up(tokens, 128) > launch.processors;
    if (sm90::available(launch) && !portable_kernels_forced()) {
        if (tokens <= 8)
            return in(OnHopper<8, 16, 4, 4, 80>());
        if (tokens <= 32)
            return tall ? in(OnHopper<32, 16, 2, 6, 80>()) : in(OnHopper<32, 8, 4, 5, 128>());
        if (tokens <= 64)
            return tall ? in(OnHopper<64, 16, 2, 5, 128>()) : in(OnHopper<64, 8, 4, 3, 168>());
        return tall ? in(OnHopper<128, 16, 2, 3, 128>()) : in(OnHopper<128, 8, 2, 4, 168>());
    }
    if (launch.shared_bytes_limit < VOLTA_SHARED_BYTES)
        return in(Tiling<WarpSums, ThreadFeed, Stages<16, 8, 2, 2>, 128>());
    return tokens <= 16 ? in(Tiling<WarpSums, ThreadFeed, Stages<16, 8, 2, 4>, 128>())
                        : in(Tiling<WarpSums, ThreadFeed, Stages<64, 8, 2, 2>, 128>());
}

} // namespace

const char *multiply(const decode_linear_args &op, const Launch &launch) {
    return op.x.dtype == DTYPE_BF16 ? multiply_as<bf16>(op, launch) : multiply_as<f16>(op, launch);
}

} // namespace generation
