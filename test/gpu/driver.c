/* The driver's behaviour that UCR relies on. It passes on a real GPU and on the stand-in, which
 * keeps the stand-in honest. Every observation is printed, and a mismatch does not stop the rest.
 *
 * `driver devices` prints the number of devices and the name of the first. */
#include "../harness/cases.h"
#include "driver_calls.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201 };
enum { INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600 };
enum { CONTEXT_IS_DESTROYED = 709, ALREADY_REGISTERED = 712, NOT_REGISTERED, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 906 };
enum { CONTEXT = 1, TYPE, SYNC_MEMOPS = 6, BUFFER_ID, MANAGED, ORDINAL, IPC_CAPABLE, START, SIZE };
enum { HANDLE_TYPES = 14, POOL = 17, MAPPING_SIZE, MAPPING_START };
enum { ON_HOST = 1, ON_DEVICE };

#define EXPECT(expression, wanted) expect(#expression, (long)(expression), wanted, __LINE__)
static void expect(const char *what, long seen, long wanted, int line) {
    if (verify(seen == wanted, "%s = %ld, not %ld (line %d)", what, seen, wanted, line))
        printf("ok   line %d: %s = %ld\n", line, what, seen);
}

static uint64_t attribute(int which, Address address) {
    uint64_t value = 0;
    MUST(cuPointerGetAttributes(1, &which, &(void *){&value}, address));
    return value;
}

static Address allocate(size_t size) {
    Address address;
    MUST(cuMemAlloc(&address, size));
    return address;
}

static int byte_at(Address address, Stream stream) {
    unsigned char byte;
    MUST(cuMemcpyAsync((Address)&byte, address, 1, stream));
    MUST(cuStreamSynchronize(stream));
    return byte;
}

static int host_can_read(Address address) {
    int ends[2];
    MUST(pipe(ends));
    int readable = write(ends[1], (void *)address, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return readable;
}

static int primary_is_active(void) {
    int active;
    MUST(cuDevicePrimaryCtxGetState(0, &(unsigned){0}, &active));
    return active;
}

CASE(context_stacks) {
    Context context, user;
    Address address;
    EXPECT(cuCtxGetCurrent(&context), NOT_INITIALIZED);
    EXPECT(cuPointerGetAttributes(1, &(int){TYPE}, &(void *){&address}, 64), NOT_INITIALIZED);
    MUST(cuInit(0));
    EXPECT(current_context(), 0);
    EXPECT(primary_is_active(), 0);
    EXPECT(cuCtxPopCurrent(&context), INVALID_CONTEXT);
    EXPECT(cuMemAlloc(&address, 8), INVALID_CONTEXT);
    EXPECT(cuStreamCreate(&(Stream){0}, 0), INVALID_CONTEXT);
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    EXPECT(current_context(), 0);
    MUST(cuCtxPushCurrent(context));
    MUST(cuCtxCreate(&user, 0, 0));
    EXPECT(current_context() == user, 1);

    Address owned = allocate(MIB);
    Stream stream = new_stream(NON_BLOCKING);
    Event event;
    uint64_t first_id, second_id;
    MUST(cuEventCreate(&event, NO_TIMING));
    MUST(cuCtxGetId(user, &first_id));
    MUST(cuCtxPopCurrent(&user));
    EXPECT(current_context() == context, 1);
    EXPECT(cuEventRecord(event, new_stream(0)), INVALID_HANDLE);
    EXPECT(cuEventRecord(event, stream), OK);
    EXPECT(cuStreamWaitEvent(new_stream(0), event, 0), OK);
    EXPECT(cuMemcpy(allocate(8), owned, 8), OK);
    EXPECT(cuMemcpyAsync(owned, owned + 8, 8, stream), OK);
    MUST(cuCtxSynchronize());

    MUST(cuCtxSetCurrent(NULL));
    EXPECT(cuMemcpy(owned, owned + 8, 8), INVALID_CONTEXT);
    EXPECT(cuMemcpyAsync(owned, owned + 8, 8, stream), OK);
    EXPECT(cuMemGetAddressRange(&address, NULL, owned), INVALID_CONTEXT);
    EXPECT(cuIpcGetMemHandle(&(IpcHandle){0}, owned), INVALID_CONTEXT);
    EXPECT(cuStreamQuery(NULL), INVALID_CONTEXT);
    EXPECT(cuEventRecord(event, stream), OK);
    EXPECT(cuStreamSynchronize(stream), OK);
    EXPECT(cuEventQuery(event), OK);
    EXPECT(cuEventDestroy(event), OK);
    EXPECT(cuStreamDestroy(stream), OK);
    EXPECT(attribute(CONTEXT, owned) == (Address)user, 1);
    EXPECT(cuMemFree(owned), OK);

    MUST(cuCtxSetCurrent(user));
    owned = allocate(MIB);
    MUST(cuCtxDestroy(user));
    EXPECT(current_context(), 0);
    EXPECT(attribute(TYPE, owned), 0);
    MUST(cuCtxCreate(&user, 0, 0));
    MUST(cuCtxGetId(user, &second_id));
    EXPECT(second_id != first_id, 1);
}

CASE(primary_context) {
    Context primary = enter_primary(0), again;
    uint64_t first_id, second_id;
    Address device = allocate(MIB), pool, host = (Address)aligned_alloc(4096, MIB);
    Address mapped = map_chunks(0, NOT_EXPORTABLE, 1, CHUNK_SIZE);
    MUST(cuMemAllocAsync(&pool, MIB, NULL));
    MUST(cuMemHostRegister(host, MIB, 0));
    MUST(cuCtxGetId(primary, &first_id));
    MUST(cuDevicePrimaryCtxReset(0));
    EXPECT(primary_is_active(), 0);
    EXPECT(current_context() == primary, 1);
    EXPECT(cuCtxGetId(primary, &second_id), CONTEXT_IS_DESTROYED);
    EXPECT(cuMemAlloc(&(Address){0}, 8), CONTEXT_IS_DESTROYED);
    EXPECT(cuCtxPushCurrent(primary), OK);
    EXPECT(attribute(TYPE, device), 0);
    EXPECT(attribute(TYPE, host), 0);
    EXPECT(attribute(TYPE, mapped), ON_DEVICE);
    EXPECT(attribute(TYPE, pool), ON_DEVICE);

    MUST(cuDevicePrimaryCtxRetain(&again, 0));
    EXPECT(again == primary, 1);
    MUST(cuCtxGetId(primary, &second_id));
    EXPECT(second_id != first_id, 1);
    EXPECT(cuMemHostUnregister(host), NOT_REGISTERED);
    /* The reference taken before the reset still counts. */
    EXPECT(cuDevicePrimaryCtxRelease(0), OK);
    EXPECT(primary_is_active(), 1);
    EXPECT(cuDevicePrimaryCtxRelease(0), OK);
    EXPECT(primary_is_active(), 0);
    EXPECT(cuDevicePrimaryCtxRelease(0), INVALID_CONTEXT);
}

CASE(allocations) {
    Address primary = (Address)enter_primary(0), managed, pinned, pool, start;
    Address device = allocate(4 * MIB), small = allocate(1000), host = (Address)malloc(8 * MIB);
    uint64_t id = attribute(BUFFER_ID, device);
    IpcHandle handle;
    EXPECT(attribute(TYPE, device + 5), ON_DEVICE);
    EXPECT(attribute(CONTEXT, device) == primary, 1);
    EXPECT(attribute(START, device + 5) - device, 0);
    EXPECT(attribute(SIZE, small), 1000);
    EXPECT(attribute(MAPPING_SIZE, small), CHUNK_SIZE);
    EXPECT(attribute(IPC_CAPABLE, device), 1);
    EXPECT(attribute(SYNC_MEMOPS, device), 0);
    EXPECT(host_can_read(device), 0);
    EXPECT(cuMemcpy(host, device + 1, 4 * MIB), INVALID_VALUE);
    EXPECT(cuMemcpy(host, small, 1001), INVALID_VALUE);
    EXPECT(cuMemFree(device + 512), INVALID_VALUE);
    MUST(cuMemFree(device));
    EXPECT(attribute(TYPE, device), 0);
    EXPECT(host_can_read(device), 0);
    EXPECT(cuMemGetAddressRange(&start, NULL, device), NOT_FOUND);
    EXPECT(allocate(4 * MIB) == device, 1);
    EXPECT(attribute(BUFFER_ID, device) != id, 1);
    EXPECT(cuMemAlloc(&start, (size_t)1 << 42), OUT_OF_MEMORY);

    EXPECT(attribute(TYPE, host), 0);
    EXPECT((int)attribute(ORDINAL, host), -2);
    EXPECT(cuPointerGetAttribute(&start, TYPE, host), INVALID_VALUE);
    MUST(cuMemHostRegister(host, MIB, 0));
    EXPECT(attribute(TYPE, host), ON_HOST);
    EXPECT(cuMemHostRegister(host + 8, 8, 0), ALREADY_REGISTERED);
    EXPECT(cuMemcpy(host, device, 2 * MIB), INVALID_VALUE);
    MUST(cuMemAllocHost(&pinned, MIB));
    EXPECT(attribute(TYPE, pinned), ON_HOST);
    EXPECT(attribute(CONTEXT, pinned) == primary, 1);

    MUST(cuMemAllocManaged(&managed, MIB, ATTACH_GLOBAL));
    EXPECT(attribute(TYPE, managed), ON_DEVICE);
    EXPECT(attribute(MANAGED, managed), 1);
    EXPECT(attribute(CONTEXT, managed) == primary, 1);
    EXPECT(attribute(SYNC_MEMOPS, managed), 1);
    EXPECT(attribute(IPC_CAPABLE, managed), 0);
    EXPECT(cuIpcGetMemHandle(&handle, managed), INVALID_VALUE);

    MUST(cuMemAllocAsync(&pool, MIB, NULL));
    EXPECT(attribute(TYPE, pool), ON_DEVICE);
    EXPECT(attribute(CONTEXT, pool), 0);
    EXPECT(attribute(ORDINAL, pool), 0);
    EXPECT(attribute(SIZE, pool), MIB);
    EXPECT(attribute(POOL, pool) != 0, 1);
    EXPECT(attribute(IPC_CAPABLE, pool), 0);
    EXPECT(cuIpcGetMemHandle(&handle, pool), INVALID_VALUE);
    EXPECT(cuPointerSetAttribute(&(int){1}, SYNC_MEMOPS, pool), OK);
}

CASE(virtual_memory) {
    enter_primary(0);
    Address start = map_chunks(0, NOT_EXPORTABLE, 3, CHUNK_SIZE), second = start + CHUNK_SIZE, base;
    size_t size;
    Chunk chunk;
    int descriptor;
    EXPECT(attribute(TYPE, second), ON_DEVICE);
    EXPECT(attribute(CONTEXT, second), 0);
    EXPECT(attribute(IPC_CAPABLE, second), 0);
    EXPECT(attribute(HANDLE_TYPES, second), NOT_EXPORTABLE);
    EXPECT(attribute(START, second) - start, 0);
    EXPECT(attribute(SIZE, second), 3 * CHUNK_SIZE);
    EXPECT(attribute(MAPPING_START, second + 1) - start, CHUNK_SIZE);
    EXPECT(attribute(MAPPING_SIZE, second), CHUNK_SIZE);
    EXPECT(attribute(BUFFER_ID, second) != attribute(BUFFER_ID, start), 1);
    MUST(cuMemGetAddressRange(&base, &size, second + 1));
    EXPECT(base - start, CHUNK_SIZE);
    EXPECT(size, CHUNK_SIZE);
    EXPECT(cuPointerSetAttribute(&(int){1}, SYNC_MEMOPS, start), NOT_SUPPORTED);
    EXPECT(cuIpcGetMemHandle(&(IpcHandle){0}, start), INVALID_VALUE);
    MUST(cuMemRetainAllocationHandle(&chunk, second + 1));
    EXPECT(cuMemExportToShareableHandle(&descriptor, chunk, AS_DESCRIPTOR, 0), INVALID_VALUE);
    EXPECT(cuMemRetainAllocationHandle(&chunk, allocate(MIB)), INVALID_VALUE);
    EXPECT(cuMemsetD8(second - 4, 7, 8), OK);
    EXPECT(byte_at(second + 3, NULL), 7);
    MUST(cuMemUnmap(second, CHUNK_SIZE));
    EXPECT(attribute(TYPE, second), 0);
    EXPECT(cuMemcpy(allocate(8), second - 4, 8), INVALID_VALUE);

    start = map_chunks(0, AS_DESCRIPTOR, 1, CHUNK_SIZE);
    EXPECT(attribute(HANDLE_TYPES, start), AS_DESCRIPTOR);
    MUST(cuMemsetD8(start, 9, 8));
    MUST(cuMemRetainAllocationHandle(&chunk, start));
    MUST(cuMemExportToShareableHandle(&descriptor, chunk, AS_DESCRIPTOR, 0));
    MUST(cuMemImportFromShareableHandle(&chunk, descriptor, AS_DESCRIPTOR));
    MUST(cuMemMap(second, CHUNK_SIZE, 0, chunk, 0));
    MUST(cuMemSetAccess(second, CHUNK_SIZE, &(Access){1, 0, 3}, 1));
    EXPECT(byte_at(second, NULL), 9);
}

/* A gate holds a stream at a known point, so that nothing here depends on timing. */
CASE(stream_order) {
    enter_primary(0);
    Address device = allocate(MIB), gate;
    Stream blocking = new_stream(0), apart = new_stream(NON_BLOCKING);
    Event event;
    MUST(cuMemAllocHost(&gate, 8));
    MUST(cuEventCreate(&event, NO_TIMING));
    *(volatile uint32_t *)gate = 0;
    MUST(cuMemsetD8(device, 1, MIB));
    MUST(cuCtxSynchronize());
    EXPECT(cuEventQuery(event), OK);

    MUST(cuStreamWaitValue32(NULL, gate, 1, 0));
    MUST(cuMemsetD8(device, 2, MIB));
    EXPECT(cuStreamQuery(NULL), NOT_READY);
    EXPECT(byte_at(device, apart), 1);
    EXPECT(cuStreamQuery(blocking), OK); /* although work given to it would wait */
    MUST(cuEventRecord(event, blocking));
    EXPECT(cuEventQuery(event), NOT_READY);
    MUST(cuStreamWaitEvent(apart, event, 0));
    MUST(cuStreamWriteValue32(apart, gate + 4, 5, 0));
    EXPECT(cuStreamQuery(apart), NOT_READY);
    *(volatile uint32_t *)gate = 1;
    EXPECT(byte_at(device, apart), 2);
    EXPECT(((volatile uint32_t *)gate)[1], 5);

    MUST(cuStreamWaitValue32(blocking, gate, 2, 0));
    EXPECT(cuStreamQuery(NULL), NOT_READY);
    *(volatile uint32_t *)gate = 2;

    /* Memory is forgotten when its release is queued, not when that runs. */
    Address pool;
    MUST(cuMemAllocAsync(&pool, MIB, blocking));
    MUST(cuStreamWaitValue32(blocking, gate, 3, 0));
    MUST(cuMemFreeAsync(pool, blocking));
    EXPECT(attribute(TYPE, pool), 0);
    EXPECT(cuMemcpyDtoDAsync(device, pool, 8, apart), INVALID_VALUE);
    *(volatile uint32_t *)gate = 3;

    /* A copy from pageable memory waits for the stream's earlier work, though not for its own. */
    occupy(NULL, 20);
    MUST(cuEventRecord(event, NULL));
    MUST(cuMemcpy(device, (Address) "x", 1));
    EXPECT(cuEventQuery(event), OK);

    MUST(cuPointerSetAttribute(&(int){1}, SYNC_MEMOPS, device));
    occupy(NULL, 20);
    MUST(cuMemsetD8(device, 6, MIB));
    EXPECT(byte_at(device, apart), 6);

    if (cuMemcpyBatchAsync) {
        Address to[] = {device + 8, device + 16}, from[] = {gate, gate + 4};
        size_t sizes[] = {1, 1}, first = 0, failed;
        CopyAttributes order = {1, {0}};
        EXPECT(cuMemcpyBatchAsync(to, from, sizes, 2, &order, &first, 1, &failed, NULL),
               INVALID_VALUE);
        EXPECT(cuMemcpyBatchAsync(to, from, sizes, 2, &order, &first, 1, &failed, apart), OK);
        EXPECT(byte_at(device + 16, apart), 5);
    } else {
        puts("skip batched copies: they need a driver for CUDA 12.8");
    }

    int capturing;
    MUST(cuStreamBeginCapture(apart, 0));
    MUST(cuMemcpyAsync(device, gate, 1, apart));
    MUST(cuStreamIsCapturing(apart, &capturing));
    EXPECT(capturing, 1);
    MUST(cuStreamEndCapture(apart, &(void *){0}));
    EXPECT(byte_at(device, apart), 6);

    MUST(cuStreamBeginCapture(blocking, 0));
    EXPECT(cuStreamIsCapturing(NULL, &capturing), CAPTURE_IMPLICIT);
    EXPECT(cuEventQuery(event), CAPTURE_UNSUPPORTED);
    EXPECT(cuStreamQuery(apart), CAPTURE_UNSUPPORTED);
    EXPECT(cuMemAlloc(&device, 8), CAPTURE_UNSUPPORTED);
    MUST(cuStreamIsCapturing(blocking, &capturing));
    EXPECT(capturing, 2);
}

static const char EMPTY_MODULE[] = ".version 6.0\n.target sm_50\n.address_size 64\n";
static Context shared_context;
static Stream copy_stream;
static Address doomed, copied;
static void *module;

static int load_module(void) { return cuModuleLoadData(&module, EMPTY_MODULE); }
static int unload_module(void) { return cuModuleUnload(module); }
static int free_memory(void) { return cuMemFree(doomed); }
static int make_synchronous(void) { return cuCtxSetFlags(CONTEXT_SYNC_MEMOPS); }
static int copy(void) { return byte_at(copied, copy_stream); }

typedef struct { int (*call)(void); pthread_t thread; atomic_int has_returned; } Caller;

static void *make_call(void *argument) {
    Caller *caller = argument;
    MUST(cuCtxSetCurrent(shared_context));
    caller->call();
    caller->has_returned = 1;
    return NULL;
}

/* Starts the call on a thread, and gives it time to return: long if it is `expected` to. */
static int returns(Caller *caller, int expected) {
    MUST(pthread_create(&caller->thread, NULL, make_call, caller));
    for (int step = 0; step < (expected ? 500 : 30) && !caller->has_returned; step++) usleep(10000);
    return caller->has_returned;
}

CASE(blocking_calls) {
    shared_context = enter_primary(0);
    Stream busy = new_stream(NON_BLOCKING);
    copy_stream = new_stream(NON_BLOCKING), doomed = allocate(4 * MIB), copied = allocate(8);
    MUST(load_module());
    MUST(unload_module());
    struct { int (*call)(void), lets_others_pass; } calls[] = {
        {load_module, 0}, {unload_module, 1}, {free_memory, 0}, {make_synchronous, 0}};
    for (int index = 0; index < LENGTH(calls) - !cuCtxSetFlags; index++) {
        volatile uint32_t *release = hold(busy);
        Caller first = {.call = calls[index].call}, second = {.call = copy};
        int passes = calls[index].lets_others_pass;
        EXPECT(returns(&first, 0), 0);
        EXPECT(returns(&second, passes), passes);
        *release = 1;
        MUST(pthread_join(first.thread, NULL) || pthread_join(second.thread, NULL));
    }

    /* Of the two ways to wait for a whole context, one spoils a capture. So does the flag. */
    MUST(load_module());
    MUST(cuStreamBeginCapture(busy, 2));
    EXPECT(unload_module(), OK);
    EXPECT(cuStreamEndCapture(busy, &(void *){0}), OK);
    MUST(cuStreamBeginCapture(busy, 2));
    EXPECT(cuCtxSynchronize(), CAPTURE_UNSUPPORTED);
    EXPECT(cuStreamEndCapture(busy, &(void *){0}), CAPTURE_INVALIDATED);
    if (!cuCtxSetFlags) return;
    MUST(cuCtxSetFlags(0));
    MUST(cuStreamBeginCapture(busy, 2));
    make_synchronous();
    EXPECT(cuStreamEndCapture(busy, &(void *){0}), CAPTURE_INVALIDATED);
}

/* Behind a held stream in its hardware queue, a stream gives no sign that its own work has ended. */
CASE(shared_queue) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    enter_primary(0);
    Stream held = new_stream(NON_BLOCKING), other = new_stream(NON_BLOCKING);
    Address word;
    Event event;
    MUST(cuMemAllocHost(&word, 4));
    MUST(cuEventCreate(&event, NO_TIMING));
    *(volatile uint32_t *)word = 0;
    volatile uint32_t *release = hold(held);
    MUST(cuStreamWriteValue32(other, word, 1, 0));
    MUST(cuEventRecord(event, other));
    usleep(300000);
    EXPECT(*(volatile uint32_t *)word, 0);
    EXPECT(cuEventQuery(event), NOT_READY);
    EXPECT(cuStreamQuery(other), NOT_READY);
    *release = 1;
    EXPECT(cuStreamSynchronize(other), OK);
    EXPECT(*(volatile uint32_t *)word, 1);
}

static void meet(int link) {
    char byte = 0;
    MUST(write(link, &byte, 1) != 1 || read(link, &byte, 1) != 1);
}

static void ipc_importer(int link) {
    Context primary = enter_primary(0), user;
    IpcHandle handle;
    Address mapped, again;
    MUST(read(link, &handle, sizeof handle) != sizeof handle);
    MUST(cuCtxSetCurrent(NULL));
    EXPECT(cuIpcOpenMemHandle(&mapped, handle, LAZY_PEER_ACCESS), INVALID_CONTEXT);
    MUST(cuCtxSetCurrent(primary));
    MUST(cuIpcOpenMemHandle(&mapped, handle, LAZY_PEER_ACCESS));
    EXPECT(byte_at(mapped, NULL), 1);
    EXPECT(byte_at(mapped + MIB, NULL), 2);
    EXPECT(attribute(CONTEXT, mapped) == (Address)primary, 1);
    EXPECT(cuIpcGetMemHandle(&(IpcHandle){0}, mapped), INVALID_VALUE);
    EXPECT(cuIpcOpenMemHandle(&again, handle, LAZY_PEER_ACCESS), OK);
    EXPECT(again == mapped, 1);
    EXPECT(cuIpcCloseMemHandle(mapped), OK);
    MUST(cuCtxCreate(&user, 0, 0));
    EXPECT(cuIpcOpenMemHandle(&again, handle, LAZY_PEER_ACCESS), INVALID_HANDLE);
    MUST(cuCtxDestroy(user));
    meet(link);
    meet(link);
    EXPECT(byte_at(mapped, NULL), 1);
    EXPECT(cuIpcCloseMemHandle(mapped), OK);
    meet(link);
    meet(link);
}

CASE(ipc) {
    int links[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, links));
    pid_t importer = start_child();
    close(links[importer ? 1 : 0]);
    if (importer == 0) ipc_importer(links[1]), _exit(failure_count() != 0);

    enter_primary(0);
    Address device = allocate(256 * MIB);
    IpcHandle handle;
    MUST(cuMemsetD8(device, 1, 8));
    MUST(cuMemsetD8(device + MIB, 2, 8));
    MUST(cuCtxSynchronize());
    MUST(cuIpcGetMemHandle(&handle, device + MIB));
    EXPECT(cuIpcOpenMemHandle(&(Address){0}, handle, LAZY_PEER_ACCESS), INVALID_CONTEXT);
    MUST(write(links[0], &handle, sizeof handle) != sizeof handle);
    meet(links[0]);
    long before = free_mib();
    MUST(cuMemFree(device));
    EXPECT(free_mib() > before + 128, 0);
    meet(links[0]);
    meet(links[0]);
    EXPECT(free_mib() > before + 128, 1);
    meet(links[0]);
    CHECK(has_succeeded(importer));
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "devices") == 0) {
        char name[256] = "";
        int devices = 0;
        if (load_driver() && cuInit(0) == OK) {
            MUST(cuDeviceGetCount(&devices));
            MUST(cuDeviceGetName(name, sizeof name, 0));
        }
        printf("%d %s\n", devices, name);
        return 0;
    }
    const Case **chosen = choose_cases(arguments + 1);
    CHECK(load_driver());
    return run_cases(chosen, (Suite){.seconds = 15, .forks = true});
}
