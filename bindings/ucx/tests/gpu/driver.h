/* What the cases do with CUDA, through the libcuda that is found. */
#pragma once
#include "../sides.h"

#include "../../../../test/gpu/driver_calls.h"

static inline void open_gpu(void)
{
    enter_primary(0);
    open_pair();
}

static inline void *new_buffer(void)
{
    Address buffer;
    MUST(cuMemAlloc(&buffer, LARGE));
    MUST(cuMemsetD8(buffer, 0, LARGE));
    MUST(cuCtxSynchronize());
    return (void *)buffer;
}

static inline bool is_filled_with(void *buffer, int value)
{
    static unsigned char bytes[LARGE];
    MUST(cuMemcpy((Address)bytes, (Address)buffer, LARGE));
    return bytes[0] == value && memcmp(bytes, bytes + 1, LARGE - 1) == 0;
}
