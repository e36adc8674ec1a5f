// cudaHostAlloc clears its pages on one thread, at under 2 GB/s. So we map them ourselves, as huge pages
// where the system has those, fault them in on many threads, and leave CUDA only to register them.
#include "kernels/cuda/pinned.cuh"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

constexpr size_t PAGE_BYTES = 4096, SHARE_BYTES = 32 << 20;
constexpr int MAX_THREADS = 16;

struct Faults {
    volatile char *start;
    size_t bytes;
    std::atomic<size_t> taken;
};

static void *fault_shares(void *context) {
    Faults &faults = *(Faults *)context;
    for (size_t first; (first = faults.taken.fetch_add(SHARE_BYTES)) < faults.bytes;)
        for (size_t at = first; at < std::min(first + SHARE_BYTES, faults.bytes); at += PAGE_BYTES)
            faults.start[at] = 0;
    return nullptr;
}

static void fault_in(void *start, size_t bytes) {
    Faults faults = {(char *)start, bytes, {0}};
    cpu_set_t cores;
    int wanted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_THREADS, count = 0;
    wanted = (int)std::min<size_t>(std::min(wanted, MAX_THREADS) - 1, bytes / SHARE_BYTES);
    pthread_t threads[MAX_THREADS];
    while (count < wanted && pthread_create(&threads[count], nullptr, fault_shares, &faults) == 0)
        count++;
    fault_shares(&faults);
    while (count)
        pthread_join(threads[--count], nullptr);
}

// All three are advice, which a system may decline.
static void advise(void *start, size_t bytes) {
    madvise(start, bytes, MADV_HUGEPAGE);
    madvise(start, bytes, MADV_DONTFORK); // a child would get a copy of every pinned page
    unsigned node;
    if (syscall(SYS_getcpu, nullptr, &node, nullptr) == 0 && node < 63) { // the threads may be on other nodes
        unsigned long nodes = 1ul << node;
        syscall(SYS_mbind, start, bytes, MPOL_PREFERRED, &nodes, 64ul, 0);
    }
}

static bool map_and_register(Pinned &pinned, size_t bytes) {
    void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return false;
    advise(start, bytes);
    fault_in(start, bytes);
    if (cuda_failure(cudaHostRegister(start, bytes, cudaHostRegisterMapped), "cudaHostRegister")) {
        munmap(start, bytes);
        return false;
    }
    pinned = {start, bytes};
    return true;
}

const char *pinned_allocate(Pinned &pinned, size_t bytes) {
    int device, same_address;
    CUDA_TRY(cudaGetDevice(&device));
    CUDA_TRY(cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, device));
    if (!same_address || !map_and_register(pinned, bytes))
        CUDA_TRY(cudaHostAlloc(&pinned.memory, bytes, cudaHostAllocDefault));
    return nullptr;
}

void pinned_free(Pinned &pinned) {
    if (pinned.mapped_bytes) {
        cudaHostUnregister(pinned.memory);
        munmap(pinned.memory, pinned.mapped_bytes);
    } else if (pinned.memory) {
        cudaFreeHost(pinned.memory);
    }
    pinned = {};
}
