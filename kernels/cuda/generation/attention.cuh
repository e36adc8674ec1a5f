// decode_attention as its kernels see it.
#ifndef QLC_KERNELS_CUDA_GENERATION_ATTENTION_CUH
#define QLC_KERNELS_CUDA_GENERATION_ATTENTION_CUH

#include "kernels/cuda/grid.cuh"
#include "kernels/generation/runs.h"

namespace generation {

template <class T> struct Attention {
    View<T> q, k, v, k_cache, v_cache, out;
    View<float> table, lse;
    Tensor runs;
    int head_size, group, window;
    float scale, cap;

    explicit Attention(const decode_attention_args &op)
        : q(view<T>(op.q)), k(view<T>(op.k)), v(view<T>(op.v)), k_cache(view<T>(op.k_cache)),
          v_cache(view<T>(op.v_cache)), out(view<T>(op.out)), table(view<float>(op.table)),
          lse(view<float>(op.lse)), runs(op.runs), head_size((int)op.head_size),
          group((int)(op.q.columns / op.k_cache.columns)), window((int)op.window), scale((float)op.scale),
          cap((float)op.cap) {}

    DEVICE Runs runs_of(int64_t row) const {
        return visible_runs(&runs, row, k_cache.rows, window);
    }

    // Unfused, as on the CPU: a last bit here can move the rounding, and with it every score.
    static DEVICE float turned(float own, float other, float cosine, float sine, bool is_first) {
        return __fmul_rn(own, cosine) + __fmul_rn(other, is_first ? -sine : sine);
    }
};

// For 16-bit operands whose rows are aligned, and a table whose halves are whole packs.
const char *attend_in_tiles(const decode_attention_args &op, const Launch &launch);

} // namespace generation

#endif
