/* A buffer from any allocator, with guard bytes around it. Each call here binds the buffer's own
 * context while it runs, so the tests choose the calling thread's freely. */
#pragma once
#include "rows.h"

/* Device 0's primary context. Each case starts with it retained and current. */
extern Context primary;

typedef enum {
    DEVICE,
    MANAGED,
    POOL,
    VIRTUAL,
    VIRTUAL_EXPORTABLE,
    VIRTUAL_CHUNKS,
    PINNED,
    REGISTERED,
    PAGEABLE,
    ALLOCATORS
} Allocator;

extern const char *const allocator_names[ALLOCATORS];

typedef struct {
    Allocator allocator;
    Context context;
    /* The allocation, and the message within it. */
    Address base, address;
    size_t capacity, size;
} Buffer;

Buffer allocate(Allocator allocator, Context context, size_t offset, size_t size);
void release(Buffer buffer);

/* Each waits for its writes. `fill` also poisons the guard bytes. */
void poison(Buffer buffer);
void fill(Buffer buffer, unsigned seed);
/* Verifies that the message holds pattern(seed), or these bytes, and that the guards are intact. */
void check(Buffer buffer, unsigned seed);
void check_against(Buffer buffer, const unsigned char *wanted);

/* Rank 0 fills its buffer and rank 1 poisons its own. */
void prepare(Buffer buffer, unsigned seed);
/* A whole checked transfer from rank 0 to rank 1, between new buffers. */
void checked_transfer(Allocator from, Allocator to, Context context, size_t size, unsigned seed);

/* These leave the calling thread's context as it is. */
Context retain_primary(int device);
Context create_context(int device);
