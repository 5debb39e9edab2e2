/* What the cases do with CUDA, through the libcuda that is found. */
#pragma once
#include "../harness.h"

#include <dlfcn.h>

/* Every argument of these driver calls is an integer or a pointer. */
#define DRIVER(name, ...) CHECK(((int (*)())find(#name))(__VA_ARGS__) == 0)

enum { NON_BLOCKING = 1 };

static inline void *find(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *call = driver ? dlsym(driver, name) : NULL;
    CHECK(call);
    return call;
}

static inline void start_gpu(void)
{
    void *context;
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
    DRIVER(cuCtxSetCurrent, context);
}

static inline void open_gpu(void)
{
    start_gpu();
    open_pair();
}

static inline void *new_stream(void)
{
    void *stream;
    DRIVER(cuStreamCreate, &stream, NON_BLOCKING);
    return stream;
}

static inline void *new_buffer(void)
{
    void *buffer;
    DRIVER(cuMemAlloc_v2, &buffer, (size_t)LARGE);
    DRIVER(cuMemsetD8_v2, buffer, 0, (size_t)LARGE);
    DRIVER(cuCtxSynchronize);
    return buffer;
}

static inline bool is_filled_with(void *buffer, int value)
{
    static unsigned char bytes[LARGE];
    DRIVER(cuMemcpyDtoH_v2, bytes, buffer, (size_t)LARGE);
    return bytes[0] == value && memcmp(bytes, bytes + 1, LARGE - 1) == 0;
}
