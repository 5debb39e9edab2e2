/* The CUDA driver's calls, declared here and found with dlopen so that no toolkit is needed. */
#pragma once
#include "../harness/check.h"
#include <stdint.h>

typedef uintptr_t Address;
typedef struct Context *Context;
typedef struct Stream *Stream;
typedef struct Event *Event;
typedef uint64_t Chunk;
typedef struct { char bytes[64]; } IpcHandle;
typedef struct { int kind, handle_types, location, device; uint64_t unused[2]; } ChunkProperties;
typedef struct { int location, device, flags; } Access;
typedef struct { int source_order, unused[5]; } CopyAttributes;

#define CHUNK_SIZE (2 * MIB)

enum { NON_BLOCKING = 1, NO_TIMING = 2, ATTACH_GLOBAL = 1, LAZY_PEER_ACCESS = 1 };
enum { CONTEXT_SYNC_MEMOPS = 0x80 };
enum { NOT_EXPORTABLE = 0, AS_DESCRIPTOR = 1 };

#define DRIVER_CALLS(X) \
    X(cuInit, , unsigned) \
    X(cuDeviceGetCount, , int *) \
    X(cuDeviceGetName, , char *, int, int) \
    X(cuDevicePrimaryCtxRetain, , Context *, int) \
    X(cuDevicePrimaryCtxRelease, _v2, int) \
    X(cuDevicePrimaryCtxReset, _v2, int) \
    X(cuDevicePrimaryCtxGetState, , int, unsigned *, int *) \
    X(cuCtxCreate, _v2, Context *, unsigned, int) \
    X(cuCtxDestroy, _v2, Context) \
    X(cuCtxPushCurrent, _v2, Context) \
    X(cuCtxPopCurrent, _v2, Context *) \
    X(cuCtxSetCurrent, , Context) \
    X(cuCtxGetCurrent, , Context *) \
    X(cuCtxGetDevice, , int *) \
    X(cuCtxGetId, , Context, uint64_t *) \
    X(cuCtxSynchronize, , void) \
    X(cuCtxGetFlags, , unsigned *) \
    X(cuCtxSetFlags, , unsigned) \
    X(cuModuleLoadData, , void **, const char *) \
    X(cuModuleUnload, , void *) \
    X(cuMemGetInfo, _v2, size_t *, size_t *) \
    X(cuMemAlloc, _v2, Address *, size_t) \
    X(cuMemAllocManaged, , Address *, size_t, unsigned) \
    X(cuMemAllocAsync, , Address *, size_t, Stream) \
    X(cuMemFree, _v2, Address) \
    X(cuMemFreeAsync, , Address, Stream) \
    X(cuMemAllocHost, _v2, Address *, size_t) \
    X(cuMemFreeHost, , Address) \
    X(cuMemHostRegister, _v2, Address, size_t, unsigned) \
    X(cuMemHostUnregister, , Address) \
    X(cuMemCreate, , Chunk *, size_t, const ChunkProperties *, uint64_t) \
    X(cuMemRelease, , Chunk) \
    X(cuMemRetainAllocationHandle, , Chunk *, Address) \
    X(cuMemExportToShareableHandle, , void *, Chunk, int, uint64_t) \
    X(cuMemImportFromShareableHandle, , Chunk *, intptr_t, int) \
    X(cuMemAddressReserve, , Address *, size_t, size_t, Address, uint64_t) \
    X(cuMemAddressFree, , Address, size_t) \
    X(cuMemMap, , Address, size_t, size_t, Chunk, uint64_t) \
    X(cuMemUnmap, , Address, size_t) \
    X(cuMemSetAccess, , Address, size_t, const Access *, size_t) \
    X(cuMemGetAddressRange, _v2, Address *, size_t *, Address) \
    X(cuPointerGetAttribute, , void *, int, Address) \
    X(cuPointerGetAttributes, , unsigned, int *, void **, Address) \
    X(cuPointerSetAttribute, , const void *, int, Address) \
    X(cuIpcGetMemHandle, , IpcHandle *, Address) \
    X(cuIpcOpenMemHandle, _v2, Address *, IpcHandle, unsigned) \
    X(cuIpcCloseMemHandle, , Address) \
    X(cuMemcpy, , Address, Address, size_t) \
    X(cuMemcpyAsync, , Address, Address, size_t, Stream) \
    X(cuMemcpyDtoDAsync, _v2, Address, Address, size_t, Stream) \
    X(cuMemcpyBatchAsync, , Address *, Address *, size_t *, size_t, CopyAttributes *, size_t *, \
      size_t, size_t *, Stream) \
    X(cuMemsetD8, _v2, Address, unsigned char, size_t) \
    X(cuMemsetD8Async, , Address, unsigned char, size_t, Stream) \
    X(cuStreamCreate, , Stream *, unsigned) \
    X(cuStreamDestroy, _v2, Stream) \
    X(cuStreamQuery, , Stream) \
    X(cuStreamSynchronize, , Stream) \
    X(cuStreamWaitEvent, , Stream, Event, unsigned) \
    X(cuStreamWaitValue32, _v2, Stream, Address, uint32_t, unsigned) \
    X(cuStreamWriteValue32, _v2, Stream, Address, uint32_t, unsigned) \
    X(cuStreamBeginCapture, _v2, Stream, int) \
    X(cuStreamEndCapture, , Stream, void **) \
    X(cuStreamIsCapturing, , Stream, int *) \
    X(cuLaunchHostFunc, , Stream, void (*)(void *), void *) \
    X(cuEventCreate, , Event *, unsigned) \
    X(cuEventDestroy, _v2, Event) \
    X(cuEventRecord, , Event, Stream) \
    X(cuEventQuery, , Event)

#define DECLARE(name, version, ...) extern int (*name)(__VA_ARGS__);
DRIVER_CALLS(DECLARE)

/* False if there is no libcuda.so.1. A call that an older driver lacks is left null. */
int load_driver(void);

/* Loads and starts the driver, and makes the device's primary context current. */
Context enter_primary(int device);
Context current_context(void);

/* Maps `count` new chunks side by side, for `device` to read and write, and the reverse. */
Address map_chunks(int device, int handle_types, size_t count, size_t chunk_size);
void unmap_chunks(Address start, size_t count, size_t chunk_size);

/* Keeps a stream busy for some milliseconds, as a kernel would. */
void occupy(Stream stream, uintptr_t milliseconds);
/* Keeps a stream busy until 1 is stored in the result, as a kernel that waits for a message would. */
volatile uint32_t *hold(Stream stream);

Stream new_stream(unsigned flags);
long free_mib(void);
/* One of the stand-in's counters, such as "cuLaunchKernel_calls"; -1 on a real GPU. */
long stand_in_count(const char *name);
