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

    // The pack at `column` of a head of q or k. No load waits for another.
    DEVICE Pack<T> rotated(const View<T> &x, int64_t row, int head, int column) const {
        int n = (int)table.columns / 2;
        Pack<T> own = x.load(row, head * head_size + column);
        if (column >= 2 * n)
            return own;
        const T *values = &x.at(row, head * head_size);
        const float *angles = &table.at(row);
        return Pack<T>::rounded(floats_of([&](int i) {
            int j = min(column + i, 2 * n - 1), angle = j < n ? j : j - n;
            float other = (float)values[j < n ? j + n : angle], sine = angles[n + angle];
            // Unfused, as on the CPU: a last bit here can move the rounding, and with it every score.
            float turned = __fmul_rn(own[i], angles[angle]) + __fmul_rn(other, j < n ? -sine : sine);
            return column + i < 2 * n ? turned : own[i];
        }));
    }

    DEVICE float score_of(float product) const {
        return cap > 0 ? cap * tanhf(product * scale / cap) : product * scale;
    }
};

// For 16-bit operands, and caches whose rows are aligned.
const char *attend_in_tiles(const decode_attention_args &op, const Launch &launch);

} // namespace generation

#endif
