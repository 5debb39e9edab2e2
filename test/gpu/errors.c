/* A bad buffer fails its own request, on both sides, and the next transfer works. */
#include "buffers.h"
#include <stdio.h>

enum { SENDER_FAILED = 1, RECEIVER_FAILED = 2, BOTH_FAILED = 3 };

static int attempt(Address address, size_t size) {
    MPI_Request request;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int status = rank == 0
                     ? MPI_Isend((void *)address, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request)
                     : MPI_Irecv((void *)address, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    if (status == MPI_SUCCESS) status = MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    int failed = (status != MPI_SUCCESS) << rank;
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_BOR, MPI_COMM_WORLD);
    return failed;
}

static void run_bad_rows(const char *fault, bool freed) {
    const size_t sizes[] = {4 * MIB, 8};
    for (size_t index = 0; index < LENGTH(sizes); index++)
        for (int culprit = 0; culprit < 2; culprit++) {
            size_t size = sizes[index];
            unsigned seed =
                begin_row("%s %s, %zu bytes", culprit ? "receiving" : "sending", fault, size);
            /* Whatever the library allocates lazily must not land on the address freed below. */
            checked_transfer(DEVICE, DEVICE, primary, size, seed);
            Buffer buffer = allocate(DEVICE, primary, 0, size);
            Address address = buffer.address;
            prepare(buffer, seed);
            transfer(0, address, size, 0);
            bool gone = rank == culprit && freed;
            if (gone) release(buffer);
            else if (rank == culprit) address = buffer.base + buffer.capacity - size / 2;

            int failed = attempt(address, size);
            /* A short send is complete before the receiver has looked at it. */
            int wanted = culprit == 1 && size == 8 ? RECEIVER_FAILED : BOTH_FAILED;
            verify(!(wanted & ~failed & 1 << rank), "the request succeeded");
            if (!gone) release(buffer);
            checked_transfer(DEVICE, DEVICE, primary, size, seed + 1);
        }
}

CASE(past_the_end) {
    run_bad_rows("past the end of an allocation", false);
}

CASE(freed_pointer) { run_bad_rows("with a freed pointer", true); }

/* Runs `attempt` while both ranks hold all of the device's free memory, which takes no context. */
static int attempt_on_full_device(Buffer buffer) {
    ChunkProperties properties = {1, NOT_EXPORTABLE, 1, 0, {0}};
    Chunk ballast[256];
    size_t count = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (size_t size = (size_t)1 << 38; size >= CHUNK_SIZE; size /= 2)
        while (count < LENGTH(ballast) && cuMemCreate(&ballast[count], size, &properties, 0) == 0)
            count++;
    verify(count < LENGTH(ballast), "the device did not fill up");
    MPI_Barrier(MPI_COMM_WORLD);
    int failed = attempt(buffer.address, buffer.size);
    while (count > 0) MUST(cuMemRelease(ballast[--count]));
    MPI_Barrier(MPI_COMM_WORLD);
    return failed;
}

/* It runs first, before any staging exists, and replaces the primary context. */
CASE(out_of_memory) {
    /* Memory that cannot be exported is staged on the device. The host may do instead, unless the
     * driver needs room even to pin memory or to make a stream. */
    unsigned seed = begin_row("the device has no room for staging");
    Buffer buffer = allocate(VIRTUAL, primary, 0, 16 * MIB);
    prepare(buffer, seed);
    int failed = attempt_on_full_device(buffer);
    if (rank == 0) printf("with no room for staging the transfer %s\n", failed ? "failed" : "arrived");
    verify(failed == 0 || failed == BOTH_FAILED, "only one side was told");
    if (!failed) check(buffer, seed);

    /* The buffer outlives every context, and nothing can be copied without one. */
    for (int culprit = 0; culprit < 2; culprit++) {
        seed = begin_row("the device has no room for the %s's context", culprit ? "receiver" : "sender");
        MUST(cuCtxSetCurrent(NULL));
        if (rank == culprit) MUST(cuDevicePrimaryCtxReset(0));
        verify(attempt_on_full_device(buffer) & 1 << rank, "the request succeeded");
        if (rank == culprit) buffer.context = primary = retain_primary(0);
        checked_transfer(VIRTUAL, VIRTUAL, primary, 16 * MIB, seed);
    }
    release(buffer);
}
