// A warp's sums for 16 rows of weights, which are the left factor and lie in registers, and a tile of tokens
// in shared memory. The tokens are the columns of the product, so even 8 of them fill the tensor cores'
// shape.
#ifndef QLC_KERNELS_CUDA_GENERATION_LINEAR_SUMS_CUH
#define QLC_KERNELS_CUDA_GENERATION_LINEAR_SUMS_CUH

#include "kernels/cuda/sm90/group_matmuls.cuh"
#include "kernels/cuda/warp_matmuls.cuh"

namespace generation {

template <class T> using Panel = Weights<T, PANEL_COLUMNS>;

template <class T, int TOKENS> struct WarpSums {
    static constexpr bool COMPILED = true;
    Fragment<TOKENS> values = {};

    static DEVICE void publish() {}

    DEVICE void add(Panel<T> &weights, Panel<T> &, SharedTile<TOKENS, PANEL_COLUMNS> tokens) {
        UNROLLED for (int s = 0; s < PANEL_COLUMNS / 16; s++) {
            auto left = left_square(weights.squares[s].words);
            UNROLLED for (int i = 0; i < TOKENS / 8; i += 2) {
                multiply_squares<T>(values.values[i], values.values[i + 1], left,
                                    square_at<SquareUse::RIGHT_TRANSPOSED>(tokens, 8 * i, 16 * s));
            }
        }
    }

    DEVICE void finish(Panel<T> &) {}
};

// The same by a warpgroup, on sm_90a. The next panel is dequantized while the last is multiplied.
template <class Element, int TOKENS> struct GroupSums {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr bool COMPILED = true;
#else
    static constexpr bool COMPILED = false;
#endif
    Fragment<TOKENS> values = {};

    // Between a thread's writes to a tile and the barrier.
    static DEVICE void publish() {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    // Frees the `earlier` weights.
    DEVICE void add(Panel<Element> &weights, Panel<Element> &earlier,
                    SharedTile<TOKENS, PANEL_COLUMNS> tokens) {
        sm90::pin(weights);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLLED for (int s = 0; s < PANEL_COLUMNS / 16; s++)
            start(values, weights.squares[s].words, sm90::describe(tokens, 0, 16 * s));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        sm90::await<1>(earlier);
    }

    DEVICE void finish(Panel<Element> &latest) {
        sm90::await<0>(values, latest);
    }

  private:
    static DEVICE void start(Fragment<TOKENS> &sums, const uint32_t (&left)[4], uint64_t right) {
#define SUMS_8 BLOCK(0)
#define SUMS_16 BLOCK(0), BLOCK(1)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define FACTORS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
        if constexpr (TOKENS == 8)
            WGMMA(8, "{%4, %5, %6, %7}, %8, 1, 1, 1, 0", FACTORS);
        else if constexpr (TOKENS == 16)
            WGMMA(16, "{%8, %9, %10, %11}, %12, 1, 1, 1, 0", FACTORS);
        else if constexpr (TOKENS == 32)
            WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", FACTORS);
        else if constexpr (TOKENS == 64)
            WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", FACTORS);
        else if constexpr (TOKENS == 128)
            WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", FACTORS);
        else
            WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 0", FACTORS);
#undef FACTORS
    }
};

} // namespace generation

#endif
