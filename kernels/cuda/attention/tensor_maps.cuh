// Attention's inputs as the copy engine reads them.
#ifndef QLC_KERNELS_CUDA_ATTENTION_TENSOR_MAPS_CUH
#define QLC_KERNELS_CUDA_ATTENTION_TENSOR_MAPS_CUH

#include "kernels/cuda/attention/problem.cuh"
#include "kernels/cuda/sm90/tensor_maps.cuh"

namespace attention {

constexpr int BOX_ROWS = 64;

struct TensorMaps {
    CUtensorMap scored[SIDE_COUNT], weighed[SIDE_COUNT];
};

inline const char *make_tensor_maps(const Problem &problem, TensorMaps &maps, int box_rows = BOX_ROWS) {
    for (Side side : {QUERIES, KEYS}) {
        TRY(sm90::make_head_map(problem.sides[side].scored, problem.head_size, box_rows, maps.scored[side]));
        TRY(sm90::make_head_map(problem.sides[side].weighed, problem.head_size, box_rows,
                                maps.weighed[side]));
    }
    return nullptr;
}

} // namespace attention

#endif
