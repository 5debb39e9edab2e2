/* The matrix through the runtime API, with cudaSetDevice and cudaDeviceReset. Needs a real GPU. */
#include "rows.h"
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum { DEVICE, MANAGED, POOL, PINNED, PAGEABLE, ALLOCATORS } Allocator;
typedef enum { SAME_THREAD, NEW_THREAD, AFTER_MEMSET, OTHER_DEVICE, BINDINGS } Binding;

static const char *allocator_names[] = {"cudaMalloc", "cudaMallocManaged", "cudaMallocAsync",
                                        "cudaMallocHost", "malloc"};
static const char *binding_names[] = {"the same thread", "a thread with no context",
                                      "straight after cudaMemset", "a thread on another device"};
static const size_t sizes[] = {8, 4 * MIB, 16 * MIB};
static unsigned char scratch[LARGEST], constant[LARGEST];

static void *allocate(Allocator allocator, size_t size) {
    void *buffer;
    switch (allocator) {
    case DEVICE: MUST(cudaMalloc(&buffer, size)); break;
    case MANAGED: MUST(cudaMallocManaged(&buffer, size, cudaMemAttachGlobal)); break;
    case POOL: MUST(cudaMallocAsync(&buffer, size, NULL)); break;
    case PINNED: MUST(cudaMallocHost(&buffer, size)); break;
    default: buffer = malloc(size);
    }
    return buffer;
}

static void release(Allocator allocator, void *buffer) {
    if (allocator == PAGEABLE) free(buffer);
    else if (allocator == PINNED) MUST(cudaFreeHost(buffer));
    else if (allocator == POOL) MUST(cudaFreeAsync(buffer, NULL));
    else MUST(cudaFree(buffer));
}

static void run_row(Binding binding, Allocator from, Allocator to, size_t size, const char *when) {
    unsigned seed = begin_row("%s to %s, %zu bytes, %s%s", allocator_names[from],
                              allocator_names[to], size, binding_names[binding], when);
    Allocator allocator = rank == 0 ? from : to;
    const unsigned char *wanted =
        binding == AFTER_MEMSET ? memset(constant, seed % 128, size) : pattern(seed);
    MUST(cudaSetDevice(0));
    void *buffer = allocate(allocator, size);
    if (allocator == PAGEABLE) memset(buffer, POISON, size);
    else MUST(cudaMemset(buffer, POISON, size));
    MUST(cudaDeviceSynchronize());

    /* Neither write is followed by a synchronisation. */
    if (rank == 0 && binding == AFTER_MEMSET) {
        occupy(NULL, 3);
        MUST(cudaMemset(buffer, wanted[0], size));
    } else if (rank == 0) {
        MUST(cudaMemcpy(buffer, wanted, size, cudaMemcpyDefault));
    }
    if (binding == OTHER_DEVICE) MUST(cudaSetDevice(1));
    if (binding == NEW_THREAD) transfer_on_new_thread((Address)buffer, size);
    else transfer(0, (Address)buffer, size, 0);

    MUST(cudaSetDevice(0));
    MUST(cudaMemcpy(scratch, buffer, size, cudaMemcpyDefault));
    verify_bytes("the message", scratch, wanted, size);
    release(allocator, buffer);
}

int main(int count, char **arguments) {
    start_rows(&count, &arguments);
    for (Binding binding = 0; binding < BINDINGS; binding++) {
        if (binding == OTHER_DEVICE && device_count < 2) {
            if (rank == 0) puts("skip rows from a thread on another device: there is one GPU");
            continue;
        }
        for (size_t size = 0; size < LENGTH(sizes); size++)
            for (Allocator from = 0; from < (binding == AFTER_MEMSET ? PINNED : ALLOCATORS); from++)
                for (Allocator to = 0; to < ALLOCATORS; to++)
                    run_row(binding, from, to, sizes[size], "");
    }
    MUST(cudaDeviceReset());
    for (size_t size = 0; size < LENGTH(sizes); size++)
        for (Allocator from = 0; from < ALLOCATORS; from++)
            run_row(NEW_THREAD, from, DEVICE, sizes[size], ", after cudaDeviceReset");
    MUST(cudaDeviceReset());
    return finish_rows();
}
