// The copy engine's (TMA's) boxes of a map from make_byte_map, on their way to and from shared memory
// (sm_90). One thread starts each.
#ifndef QLC_KERNELS_CUDA_SM90_BOXES_CUH
#define QLC_KERNELS_CUDA_SM90_BOXES_CUH

#include <cuda.h>

#include "kernels/cuda/sm90/ring.cuh"

namespace sm90 {

DEVICE void start_box(uint32_t to, const CUtensorMap &map, int row, int byte, Barrier &barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(byte), "r"(row), "r"(barrier.address())
                 : "memory");
}

// To the same place, and barrier, in each of a cluster's blocks.
template <int BLOCKS>
DEVICE void start_box_for_cluster(uint32_t to, const CUtensorMap &map, int row, int byte, Barrier &barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(byte), "r"(row), "r"(barrier.address()), "h"((uint16_t)((1 << BLOCKS) - 1))
        : "memory");
}

DEVICE void store_box(uint32_t from, const CUtensorMap &map, int row, int byte) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(byte), "r"(row), "r"(from)
                 : "memory");
}

// Until this thread's stores have left shared memory.
DEVICE void await_stored_boxes() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

} // namespace sm90

#endif
