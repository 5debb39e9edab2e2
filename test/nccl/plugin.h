/* Version 11 of NCCL's network interface, declared here so that no NCCL is needed, and UCR's one
 * addition to it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS = 0, INTERNAL_ERROR = 3, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6 };
enum { HOST_POINTER = 1, CUDA_POINTER = 2, DMA_BUF_POINTER = 4 };
enum { LOG_WARN = 2, LOG_INFO = 3 };
enum { MAX_RECEIVES = 32, MAX_GROUP = 8 };

typedef struct { unsigned char bytes[128]; } Handle;

typedef void (*Logger)(int level, unsigned long subsystems, const char *file, int line,
                       const char *format, ...);

typedef struct {
    char *name, *pciPath;
    uint64_t guid;
    int ptrSupport, regIsGlobal, forceFlush, speed, port;
    float latency;
    int maxComms, maxRecvs, netDeviceType, netDeviceVersion;
    struct { int ndevs, devs[4]; } vProps;
    size_t maxP2pBytes, maxCollBytes;
    int maxMultiRequestSize;
} Properties;

typedef struct {
    const char *name;
    int (*init)(void **context, uint64_t id, void *config, Logger, void *profiler);
    int (*devices)(int *count);
    int (*getProperties)(int device, Properties *);
    int (*listen)(void *context, int device, Handle *, void **listener);
    int (*connect)(void *context, int device, Handle *, void **sender, void **offload);
    int (*accept)(void *listener, void **receiver, void **offload);
    int (*regMr)(void *connection, void *data, size_t size, int type, void **memory);
    int (*regMrDmaBuf)(void *connection, void *data, size_t size, int type, uint64_t offset, int file,
                       void **memory);
    int (*deregMr)(void *connection, void *memory);
    int (*isend)(void *sender, void *data, size_t size, int tag, void *memory, void *profiler,
                 void **request);
    int (*irecv)(void *receiver, int count, void **data, size_t *sizes, int *tags, void **memories,
                 void **profilers, void **request);
    int (*iflush)(void *receiver, int count, void **data, int *sizes, void **memories,
                  void **request);
    int (*test)(void *request, int *done, int *sizes);
    int (*closeSend)(void *sender);
    int (*closeRecv)(void *receiver);
    int (*closeListen)(void *listener);
    void *getDeviceMr, *irecvConsumed, *makeVDevice;
    int (*finalize)(void *context);
    int (*setNetAttr)(void *context, void *attributes);
} Plugin;

typedef int (*Counters)(void *context, void (*each)(void *, const char *name, uint64_t value),
                        void *argument);
