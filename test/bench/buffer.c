/* Message buffers and their checked contents. The CUDA driver is loaded at run time, so the
 * benchmark builds without a toolkit. */
#include "bench.h"

#include <dlfcn.h>
#include <string.h>

bool on_device;

static void *driver;

static void *driver_symbol(const char *name)
{
    void *symbol = dlsym(driver, name);
    REQUIRE(symbol, "libcuda has no %s", name);
    return symbol;
}

/* Every argument of these calls is an integer or a pointer; `types` is the parameter list. */
#define CUDA(name, types, ...)                                                                     \
    do {                                                                                           \
        static int(*call) types;                                                                   \
        if (!call)                                                                                 \
            call = driver_symbol(#name);                                                           \
        int result = call(__VA_ARGS__);                                                            \
        REQUIRE(result == 0, #name " failed with CUDA error %d", result);                          \
    } while (0)

void buffer_use_device(void)
{
    int device;
    void *context;
    driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    REQUIRE(driver, "%s", dlerror());
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDeviceGet, (int *, int), &device, 0);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    CUDA(cuCtxSetCurrent, (void *), context);
    on_device = true;
}

void *buffer_new(size_t size)
{
    void *buffer = NULL;
    if (on_device)
        CUDA(cuMemAlloc_v2, (void **, size_t), &buffer, size ? size : 1);
    else
        buffer = malloc(size ? size : 1);
    REQUIRE(buffer, "cannot allocate %zu bytes", size);
    return buffer;
}

void buffer_free(void *buffer)
{
    if (on_device)
        CUDA(cuMemFree_v2, (void *), buffer);
    else
        free(buffer);
}

void buffer_copy(void *to, const void *from, size_t size)
{
    if (on_device) {
        CUDA(cuMemcpy, (void *, const void *, size_t), to, from, size);
        CUDA(cuCtxSynchronize, (void));
    } else {
        memcpy(to, from, size);
    }
}

void buffer_run_kernel(void)
{
    static const char PTX[] = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry empty() { ret; }";
    static void *module, *kernel;
    if (!kernel) {
        CUDA(cuModuleLoadData, (void **, const void *), &module, PTX);
        CUDA(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "empty");
    }
    CUDA(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void *, void *), kernel,
         1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
    CUDA(cuStreamSynchronize, (void *), NULL);
}

/* Each word differs from its neighbours and from that of another seed, so misplaced and stale
 * data both show. */
static const uint64_t STRIDE = 0x9e3779b97f4a7c15;

static void fill_host(char *bytes, size_t size, uint64_t word)
{
    size_t at = 0;
    for (; at + 8 <= size; at += 8, word += STRIDE)
        memcpy(bytes + at, &word, 8);
    memcpy(bytes + at, &word, size - at);
}

static bool host_matches(const char *bytes, size_t size, uint64_t word)
{
    uint64_t difference = 0, seen;
    size_t at = 0;
    for (; at + 8 <= size; at += 8, word += STRIDE) {
        memcpy(&seen, bytes + at, 8);
        difference |= seen ^ word;
    }
    return !difference && !memcmp(bytes + at, &word, size - at);
}

static char *staging(size_t size)
{
    static char *bytes;
    bytes = realloc(bytes, size + 1);
    REQUIRE(bytes, "cannot allocate %zu bytes", size);
    return bytes;
}

void buffer_fill(void *buffer, size_t size, uint64_t seed)
{
    char *host = on_device ? staging(size) : buffer;
    fill_host(host, size, seed);
    if (on_device)
        buffer_copy(buffer, host, size);
}

void buffer_check(const void *buffer, size_t size, uint64_t seed)
{
    if (on_device) {
        char *host = staging(size);
        buffer_copy(host, buffer, size);
        buffer = host;
    }
    REQUIRE(host_matches(buffer, size, seed), "rank %d received wrong data in %zu bytes", rank,
            size);
}
