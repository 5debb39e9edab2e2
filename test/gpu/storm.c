/* Eight threads over four contexts allocate buffers, swap them, transfer and free them.
 *
 * A thread and its twin on the other rank draw sizes and directions from one seed. Which buffer
 * each ends up holding, and so its allocator and context, is up to the race. */
#include "buffers.h"
#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 8, CONTEXTS = 4, FULL_ROUNDS = 100, QUICK_ROUNDS = 30 };

static const size_t sizes[] = {8, 3001, 100000, 2 * MIB + 8};
static Context contexts[CONTEXTS];
static uint64_t seed;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer shelf[LENGTH(sizes)];
static Address seen[THREADS * FULL_ROUNDS];
static size_t seen_count, reused, foreign;

static Buffer swap(Buffer mine, size_t size) {
    pthread_mutex_lock(&lock);
    if (mine.allocator == DEVICE) {
        size_t index = 0;
        while (index < seen_count && seen[index] != mine.base) index++;
        if (index < seen_count) reused++;
        else seen[seen_count++] = mine.base;
    }
    Buffer theirs = shelf[size];
    shelf[size] = mine;
    foreign += theirs.context != mine.context;
    pthread_mutex_unlock(&lock);
    return theirs;
}

static void *churn(void *argument) {
    int thread = (intptr_t)argument;
    uint64_t shared = seed * THREADS + thread, own = ~shared + rank * THREADS;
    Context context = contexts[thread % CONTEXTS];
    MUST(cuCtxSetCurrent(context));
    for (int round = 0; round < (is_full() ? FULL_ROUNDS : QUICK_ROUNDS); round++) {
        size_t size = next_random(&shared) % LENGTH(sizes);
        int sender = next_random(&shared) % 2;
        unsigned contents = next_random(&shared);
        Allocator allocator = next_random(&own) % 2 ? DEVICE : next_random(&own) % ALLOCATORS;
        Buffer buffer =
            swap(allocate(allocator, context, next_random(&own) % 64, sizes[size]), size);
        if (rank == sender) fill(buffer, contents);
        else poison(buffer);
        transfer(sender, buffer.address, buffer.size, thread);
        check(buffer, contents);
        release(buffer);
    }
    return NULL;
}

CASE(storm) {
    const char *given = getenv("UCR_TEST_SEED");
    seed = given ? strtoull(given, NULL, 0) : 1;
    begin_row("storm with UCR_TEST_SEED=%lu", seed);
    int other = device_count > 1;
    contexts[0] = primary;
    contexts[1] = create_context(0);
    contexts[2] = create_context(other);
    contexts[3] = other ? retain_primary(other) : create_context(0);
    for (size_t size = 0; size < LENGTH(sizes); size++)
        shelf[size] = allocate(DEVICE, contexts[size % CONTEXTS], 0, sizes[size]);

    pthread_t threads[THREADS];
    for (intptr_t index = 0; index < THREADS; index++)
        MUST(pthread_create(&threads[index], NULL, churn, (void *)index));
    for (int index = 0; index < THREADS; index++) MUST(pthread_join(threads[index], NULL));

    verify(reused > 0, "no device address was reused, so the storm proved little");
    verify(foreign > 0, "no buffer changed context, so the storm proved little");
    for (size_t size = 0; size < LENGTH(sizes); size++) release(shelf[size]);
    for (int index = 1; index < CONTEXTS - other; index++) MUST(cuCtxDestroy(contexts[index]));
}
