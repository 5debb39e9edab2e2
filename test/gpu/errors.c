/* A bad buffer fails its own request, on both sides, and the next transfer works. */
#include "suites.h"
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

static void run_bad_rows(Context primary, const char *fault, bool freed) {
    const size_t sizes[] = {4 * MIB, 8};
    for (size_t index = 0; index < COUNT(sizes); index++)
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

void past_the_end(Context primary) {
    run_bad_rows(primary, "past the end of an allocation", false);
}

void freed_pointer(Context primary) { run_bad_rows(primary, "with a freed pointer", true); }

/* Memory that cannot be exported needs staging, and there is no room for that. Getting the bytes
 * across some other way is as good as failing. It runs first, before any staging exists. */
void out_of_memory(Context primary) {
    unsigned seed = begin_row("the device is out of memory");
    Buffer buffer = allocate(VIRTUAL, primary, 0, 16 * MIB);
    Address ballast[256];
    size_t count = 0;
    prepare(buffer, seed);
    MPI_Barrier(MPI_COMM_WORLD);
    for (size_t size = (size_t)1 << 40; size >= MIB / 2; size /= 2)
        while (count < COUNT(ballast) && cuMemAlloc(&ballast[count], size) == 0) count++;
    verify(count < COUNT(ballast), "the device did not fill up");
    MPI_Barrier(MPI_COMM_WORLD);

    int failed = attempt(buffer.address, buffer.size);
    while (count > 0) MUST(cuMemFree(ballast[--count]));
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("with no device memory left the transfer %s\n", failed ? "failed" : "succeeded");
    verify(failed == 0 || failed == BOTH_FAILED, "only one side was told");
    if (!failed) check(buffer, seed);
    release(buffer);
    checked_transfer(VIRTUAL, VIRTUAL, primary, 16 * MIB, begin_row("after running out of memory"));
}
