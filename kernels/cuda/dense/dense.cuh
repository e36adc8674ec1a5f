// Large matmuls on Hopper's own instructions. Each launches nothing, and leaves `done` false, where it does
// not suit the card or the operands.
#ifndef QLC_KERNELS_CUDA_DENSE_DENSE_CUH
#define QLC_KERNELS_CUDA_DENSE_DENSE_CUH

#include "kernels/cuda/launch.cuh"

namespace dense {

struct Tuning {
    int on = 0, band = 8, turns = 1, a = 0, b = 0, out = 0, pairs = 0, strip = 0;
    Tuning() {
        if (const char *text = getenv("QLC_DENSE"))
            sscanf(text, "%d,%d,%d,%d,%d,%d,%d,%d", &on, &band, &turns, &a, &b, &out, &pairs, &strip);
    }
};
inline Tuning tuning;

const char *try_matmul(const matmul_args &op, const Launch &launch, bool &done);

// The matmul's out is the gate's `gate` and then its `up`.
const char *try_gated(const matmul_args &op, const gated_narrow_args &gate, const Launch &launch, bool &done);

} // namespace dense

#endif
