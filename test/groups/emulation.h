/*
 * Lets a C++ compiler build kernels that use ucr_device.h, so that threads can play them on the
 * stand-in driver. A block has one thread. This tests the header's logic and its talk with the
 * proxy, and says nothing of a GPU's memory ordering.
 */
#pragma once
#include <sched.h>
#include <stddef.h>
#include <string.h>
#include <time.h>

#define UCR_DEVICE_EMULATION
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct Dimensions {
    unsigned x, y, z;
};

inline thread_local Dimensions blockIdx, gridDim;
constexpr Dimensions threadIdx{0, 0, 0}, blockDim{1, 1, 1};

/* Makes the calling thread one block of a grid. */
extern "C" void become_block(unsigned block, unsigned blocks) {
    blockIdx = {block, 0, 0};
    gridDim = {blocks, 1, 1};
}

inline void __syncthreads() {}
inline int __syncthreads_or(int value) { return value; }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T> T atomicCAS(T *word, T expected, T value) {
    __atomic_compare_exchange(word, &expected, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return expected;
}

template <class T> T atomicAdd(T *word, T value) {
    for (T old = 0, seen;; old = seen)
        if ((seen = atomicCAS(word, old, old + value)) == old) return old;
}

template <class T> T atomicAdd_system(T *word, T value) { return atomicAdd(word, value); }

namespace ucr::detail {

/* There may be more players than processors. */
inline unsigned long long acquire(const unsigned long long *word, bool = false) {
    sched_yield();
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline void release(unsigned long long *word, unsigned long long value, bool = false) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

inline unsigned long long nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

} // namespace ucr::detail
