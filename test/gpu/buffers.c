#include "buffers.h"
#include <stdlib.h>
#include <string.h>

enum { GUARD = 64, PAGE = 4096 };

const char *const allocator_names[ALLOCATORS] = {
    "device", "managed",    "pool",     "virtual", "exportable virtual", "several virtual chunks",
    "pinned", "registered", "pageable",
};

static void enter(Buffer buffer) { MUST(cuCtxPushCurrent(buffer.context)); }

static void leave(void) { MUST(cuCtxPopCurrent(&(Context){0})); }

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static size_t chunk_size(Buffer buffer) {
    return buffer.allocator == VIRTUAL_CHUNKS ? CHUNK_SIZE : round_up(buffer.capacity, CHUNK_SIZE);
}

static size_t chunk_count(Buffer buffer) {
    return round_up(buffer.capacity, chunk_size(buffer)) / chunk_size(buffer);
}

Buffer allocate(Allocator allocator, Context context, size_t offset, size_t size) {
    /* Even the shortest message then lies across two chunks. */
    if (allocator == VIRTUAL_CHUNKS) offset += CHUNK_SIZE - 4;
    Buffer buffer = {allocator, context, .capacity = offset + size + GUARD, .size = size};
    int device;
    enter(buffer);
    MUST(cuCtxGetDevice(&device));
    switch (allocator) {
    case DEVICE: MUST(cuMemAlloc(&buffer.base, buffer.capacity)); break;
    case MANAGED: MUST(cuMemAllocManaged(&buffer.base, buffer.capacity, ATTACH_GLOBAL)); break;
    case PINNED: MUST(cuMemAllocHost(&buffer.base, buffer.capacity)); break;
    case POOL:
        MUST(cuMemAllocAsync(&buffer.base, buffer.capacity, NULL));
        MUST(cuStreamSynchronize(NULL));
        break;
    case REGISTERED:
    case PAGEABLE:
        buffer.base = (Address)aligned_alloc(PAGE, round_up(buffer.capacity, PAGE));
        if (allocator == REGISTERED) MUST(cuMemHostRegister(buffer.base, buffer.capacity, 0));
        break;
    default: {
        int handle_types = allocator == VIRTUAL ? NOT_EXPORTABLE : AS_DESCRIPTOR;
        buffer.base = map_chunks(device, handle_types, chunk_count(buffer), chunk_size(buffer));
    }
    }
    leave();
    buffer.address = buffer.base + offset;
    return buffer;
}

void release(Buffer buffer) {
    enter(buffer);
    switch (buffer.allocator) {
    case DEVICE:
    case MANAGED: MUST(cuMemFree(buffer.base)); break;
    case PINNED: MUST(cuMemFreeHost(buffer.base)); break;
    case POOL: MUST(cuMemFreeAsync(buffer.base, NULL)); break;
    case REGISTERED: MUST(cuMemHostUnregister(buffer.base)); /* fall through */
    case PAGEABLE: free((void *)buffer.base); break;
    default: unmap_chunks(buffer.base, chunk_count(buffer), chunk_size(buffer));
    }
    leave();
}

static size_t front_guard(Buffer buffer) {
    size_t offset = buffer.address - buffer.base;
    return offset < GUARD ? offset : GUARD;
}

static void poison_range(Buffer buffer, Address start, size_t size) {
    if (buffer.allocator >= PINNED) memset((void *)start, POISON, size);
    else if (size > 0) MUST(cuMemsetD8(start, POISON, size));
}

void poison(Buffer buffer) {
    enter(buffer);
    poison_range(buffer, buffer.address - front_guard(buffer),
                 front_guard(buffer) + buffer.size + GUARD);
    MUST(cuStreamSynchronize(NULL));
    leave();
}

void fill(Buffer buffer, unsigned seed) {
    enter(buffer);
    poison_range(buffer, buffer.address - front_guard(buffer), front_guard(buffer));
    poison_range(buffer, buffer.address + buffer.size, GUARD);
    MUST(cuMemcpy(buffer.address, (Address)pattern(seed), buffer.size));
    MUST(cuStreamSynchronize(NULL));
    leave();
}

void check_against(Buffer buffer, const unsigned char *wanted) {
    static _Thread_local unsigned char *copy;
    unsigned char guard[GUARD];
    size_t front = front_guard(buffer);
    if (!copy) copy = malloc(LARGEST + 2 * GUARD);
    memset(guard, POISON, GUARD);
    enter(buffer);
    MUST(cuMemcpy((Address)copy, buffer.address - front, front + buffer.size + GUARD));
    leave();
    verify_bytes("the guard before the message", copy, guard, front);
    verify_bytes("the message", copy + front, wanted, buffer.size);
    verify_bytes("the guard after the message", copy + front + buffer.size, guard, GUARD);
}

void check(Buffer buffer, unsigned seed) { check_against(buffer, pattern(seed)); }

void prepare(Buffer buffer, unsigned seed) {
    if (rank == 0) fill(buffer, seed);
    else poison(buffer);
}

void checked_transfer(Allocator from, Allocator to, Context context, size_t size, unsigned seed) {
    Buffer buffer = allocate(rank == 0 ? from : to, context, 0, size);
    prepare(buffer, seed);
    transfer(0, buffer.address, size, 0);
    if (rank == 1) check(buffer, seed);
    release(buffer);
}

Context retain_primary(int device) {
    Context context;
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    return context;
}

Context create_context(int device) {
    Context context;
    MUST(cuCtxCreate(&context, 0, device));
    leave();
    return context;
}
