#include "driver_calls.h"
#include <dlfcn.h>
#include <unistd.h>

#define DEFINE(name, version, ...) int (*name)(__VA_ARGS__);
DRIVER_CALLS(DEFINE)

static void *library;

int load_driver(void) {
    if (library) return 1;
    library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return 0;
#define LOAD(name, version, ...) name = dlsym(library, #name #version);
    DRIVER_CALLS(LOAD)
    return 1;
}

Context enter_primary(int device) {
    Context primary;
    CHECK(load_driver());
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&primary, device));
    MUST(cuCtxSetCurrent(primary));
    return primary;
}

Context current_context(void) {
    Context context;
    MUST(cuCtxGetCurrent(&context));
    return context;
}

Address map_chunks(int device, int handle_types, size_t count, size_t chunk_size) {
    ChunkProperties properties = {1, handle_types, 1, device, {0}};
    Address start;
    MUST(cuMemAddressReserve(&start, count * chunk_size, 0, 0, 0));
    for (size_t index = 0; index < count; index++) {
        Chunk chunk;
        MUST(cuMemCreate(&chunk, chunk_size, &properties, 0));
        MUST(cuMemMap(start + index * chunk_size, chunk_size, 0, chunk, 0));
        MUST(cuMemRelease(chunk));
    }
    MUST(cuMemSetAccess(start, count * chunk_size, &(Access){1, device, 3}, 1));
    return start;
}

void unmap_chunks(Address start, size_t count, size_t chunk_size) {
    for (size_t index = 0; index < count; index++)
        MUST(cuMemUnmap(start + index * chunk_size, chunk_size));
    MUST(cuMemAddressFree(start, count * chunk_size));
}

static void doze(void *milliseconds) { usleep(1000 * (uintptr_t)milliseconds); }

void occupy(Stream stream, uintptr_t milliseconds) {
    MUST(cuLaunchHostFunc(stream, doze, (void *)milliseconds));
}

volatile uint32_t *hold(Stream stream) {
    Address word;
    MUST(cuMemAllocHost(&word, sizeof(uint32_t)));
    *(volatile uint32_t *)word = 0;
    MUST(cuStreamWaitValue32(stream, word, 1, 0));
    return (volatile uint32_t *)word;
}

Stream new_stream(unsigned flags) {
    Stream stream;
    MUST(cuStreamCreate(&stream, flags));
    return stream;
}

long free_mib(void) {
    size_t available, total;
    MUST(cuMemGetInfo(&available, &total));
    return available / MIB;
}

long stand_in_count(const char *name) {
    /* A misspelt counter must not pass for a real GPU. */
    if (!dlsym(library, "cuInit_calls")) return -1;
    volatile long *count = dlsym(library, name);
    CHECK(count);
    return *count;
}
