/* Each suite starts with device 0's primary context retained and current. */
#pragma once
#include "buffers.h"

#define SUITES(X) \
    X(matrix) X(two_devices) X(offsets) X(unsynchronised) X(bursts) X(storm) X(window) \
    X(memory_returned) X(context_lifetime) X(out_of_memory) X(past_the_end) X(freed_pointer) \
    X(busy_side_stream) X(freed_beside_kernel) X(freed_beside_capture) X(busy_default_stream) \
    X(first_beside_kernel) X(first_behind_default_stream) X(large_pool) X(freeing_loop) \
    X(unmappable) X(all_devices)

#define DECLARE_SUITE(name) void name(Context primary);
SUITES(DECLARE_SUITE)
