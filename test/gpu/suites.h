/* Each suite starts with device 0's primary context retained and current. */
#pragma once
#include "buffers.h"

#define SUITES(X) \
    X(matrix) X(two_devices) X(offsets) X(unsynchronised) X(bursts) X(storm) X(window) \
    X(memory_returned) X(context_lifetime) X(out_of_memory) X(past_the_end) X(freed_pointer)

#define DECLARE_SUITE(name) void name(Context primary);
SUITES(DECLARE_SUITE)
