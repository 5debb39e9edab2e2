/* A reference for shared-memory bandwidth: two cores copying through a ring of chunks, with no
 * matching and no protocol. */
#include "bench.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum { CHUNKS = 8, CHUNK_BYTES = 32 << 10 };

/* One ring for each sending rank. */
static struct chunk {
    alignas(128) atomic_bool full;
    alignas(128) char bytes[CHUNK_BYTES];
} (*rings)[CHUNKS];
static unsigned sent, received;

void link_start(void)
{
    rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(rings != MAP_FAILED, "cannot map shared memory");
    pair_start();
}

void link_send(const void *buffer, size_t size, int tag)
{
    (void)tag;
    for (size_t at = 0; at < size; at += CHUNK_BYTES) {
        struct chunk *chunk = &rings[rank][sent++ % CHUNKS];
        while (atomic_load_explicit(&chunk->full, memory_order_acquire))
            continue;
        memcpy(chunk->bytes, (const char *)buffer + at,
               size - at < CHUNK_BYTES ? size - at : CHUNK_BYTES);
        atomic_store_explicit(&chunk->full, true, memory_order_release);
    }
}

void link_receive(void *buffer, size_t size, int tag)
{
    (void)tag;
    for (size_t at = 0; at < size; at += CHUNK_BYTES) {
        struct chunk *chunk = &rings[!rank][received++ % CHUNKS];
        while (!atomic_load_explicit(&chunk->full, memory_order_acquire))
            continue;
        memcpy((char *)buffer + at, chunk->bytes,
               size - at < CHUNK_BYTES ? size - at : CHUNK_BYTES);
        atomic_store_explicit(&chunk->full, false, memory_order_release);
    }
}
