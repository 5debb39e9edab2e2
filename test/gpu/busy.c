/* Transfers beside work that waits for them. A row that waits for that work in turn hangs, and fails. */
#include "buffers.h"
#include <unistd.h>

typedef struct { Buffer out, in; unsigned seed; } Pair;

static Pair new_pair(Context context, size_t size, unsigned seed) {
    Pair pair = {allocate(DEVICE, context, 0, size), allocate(DEVICE, context, 0, size), seed};
    fill(pair.out, seed + rank);
    poison(pair.in);
    return pair;
}

static void swap(Pair pair) { exchange(pair.out.address, pair.in.address, pair.in.size); }

static void check_and_release(Pair pair) {
    check(pair.in, pair.seed + !rank);
    release(pair.out), release(pair.in);
}

/* The library's own preparations are over when it has set this flag. */
static void warm_up(Context context) {
    Pair pair = new_pair(context, MIB, begin_row("the context is made synchronous"));
    swap(pair);
    for (unsigned flags = 0; !(flags & CONTEXT_SYNC_MEMOPS); usleep(1000))
        MUST(cuCtxGetFlags(&flags));
    check(pair.in, pair.seed + !rank);
}

CASE(busy_side_stream) {
    unsigned seed = begin_row("messages after a pause, beside a busy non-blocking stream");
    Pair before = new_pair(primary, MIB, seed), after = new_pair(primary, MIB, seed + 2);
    Stream stream = new_stream(NON_BLOCKING);
    swap(before);
    volatile uint32_t *done = hold(stream);
    usleep(2500000);
    MPI_Barrier(MPI_COMM_WORLD);
    swap(after);
    *done = 1;
    check_and_release(before), check_and_release(after);
}

/* Rank 1 frees what rank 0 has mapped, and rank 0 has time to hear of it. */
static void free_at_peer(Buffer buffer) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) release(buffer);
    usleep(1800000);
    MPI_Barrier(MPI_COMM_WORLD);
}

static Buffer mapped_by_rank_0(Context context) {
    Buffer buffer = allocate(DEVICE, context, 0, 256 * MIB);
    /* With two-way traffic the sender might copy. Each then maps the other's buffer. */
    transfer(1, buffer.address, MIB, 0), transfer(0, buffer.address, MIB, 0);
    transfer(1, buffer.address, MIB, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    return buffer;
}

static void await_memory(long level) {
    while (rank == 1 && free_mib() < level + 128) usleep(10000);
    MPI_Barrier(MPI_COMM_WORLD);
}

CASE(freed_beside_kernel) {
    unsigned seed = begin_row("a peer frees mapped memory while a non-blocking stream is busy");
    Pair pair = new_pair(primary, MIB, seed);
    Stream busy = new_stream(NON_BLOCKING), other = new_stream(NON_BLOCKING);
    Buffer buffer = mapped_by_rank_0(primary);
    long level = free_mib();
    volatile uint32_t *done = rank == 0 ? hold(busy) : &(uint32_t){0};
    free_at_peer(buffer);
    /* The application's own calls go on too. */
    MUST(cuMemcpyAsync(pair.in.address, pair.out.address, 8, other));
    MUST(cuStreamSynchronize(other));
    swap(pair);
    *done = 1;
    await_memory(level);
    check(pair.in, seed + !rank);
}

CASE(freed_beside_capture) {
    begin_row("a peer frees mapped memory during a graph capture");
    Stream stream = new_stream(NON_BLOCKING);
    Buffer buffer = mapped_by_rank_0(primary);
    long level = free_mib();
    if (rank == 0) MUST(cuStreamBeginCapture(stream, 0));
    free_at_peer(buffer);
    await_memory(level);
    if (rank == 0) verify(cuStreamEndCapture(stream, &(void *){0}) == 0, "the capture is spoilt");
}

CASE(busy_default_stream) {
    warm_up(primary);
    Pair pair = new_pair(primary, MIB, begin_row("a new buffer beside a busy default stream"));
    volatile uint32_t *done = hold(NULL);
    swap(pair);
    *done = 1;
    check_and_release(pair);
}

/* These two must be a process's first GPU messages. */
CASE(first_beside_kernel) {
    enum { COUNT = 64 };
    Pair pair = new_pair(primary, 8 * COUNT, begin_row("a first burst beside a busy stream"));
    Stream busy = new_stream(NON_BLOCKING), other = new_stream(NON_BLOCKING);
    volatile uint32_t *done = hold(busy);
    MPI_Request requests[2 * COUNT];
    for (int at = 0; at < COUNT; at++) {
        char *in = (char *)pair.in.address + 8 * at, *out = (char *)pair.out.address + 8 * at;
        MPI_Irecv(in, 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, requests + at);
        MPI_Isend(out, 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, requests + COUNT + at);
    }
    MPI_Waitall(2 * COUNT, requests, MPI_STATUSES_IGNORE);
    usleep(200000);
    MUST(cuMemcpyAsync(pair.out.address, pair.in.address, 8, other));
    MUST(cuStreamSynchronize(other));
    *done = 1;
    check_and_release(pair);
}

CASE(first_behind_default_stream) {
    unsigned seed = begin_row("first messages beside a busy default stream");
    /* One wait each would outlast the row. */
    Pair pairs[30];
    for (size_t at = 0; at < LENGTH(pairs); at++) pairs[at] = new_pair(primary, 8, seed + 2 * at);
    volatile uint32_t *done = hold(NULL);
    for (size_t at = 0; at < LENGTH(pairs); at++) swap(pairs[at]);
    *done = 1;
    for (size_t at = 0; at < LENGTH(pairs); at++) check_and_release(pairs[at]);
}
