/* Memory and contexts go away while the library has seen them. */
#include "buffers.h"
#include <stdio.h>
#include <unistd.h>

/* Each buffer is larger than the allowance, so that a single mapping left open fails the row. */
CASE(memory_returned) {
    const size_t size = 128 * MIB, count = is_full() ? 32 : 4;
    checked_transfer(DEVICE, DEVICE, primary, 8, begin_row("memory is returned"));
    MPI_Barrier(MPI_COMM_WORLD);
    long before = free_mib();
    MPI_Barrier(MPI_COMM_WORLD);
    for (size_t index = 0; index < count; index++) {
        Buffer buffer = allocate(index % 4 < 2 ? DEVICE : VIRTUAL_EXPORTABLE, primary, 0, size);
        int sender = index % 2;
        unsigned char last, wanted = index;
        MUST(cuMemsetD8(buffer.address + size - 1, rank == sender ? wanted : POISON, 1));
        MUST(cuStreamSynchronize(NULL));
        transfer(sender, buffer.address, size, 0);
        MUST(cuMemcpy((Address)&last, buffer.address + size - 1, 1));
        verify_bytes("the message's end", &last, &wanted, 1);
        release(buffer);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    /* No MPI call is made meanwhile: an application that computes must get its memory back too. */
    double start = MPI_Wtime();
    while (before - free_mib() > 64 && MPI_Wtime() - start < 3) usleep(20000);
    long held = before - free_mib();
    printf("rank %d: %ld MiB held after %.1f s\n", rank, held, MPI_Wtime() - start);
    verify(held <= 64, "%ld MiB are still held", held);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void use_every_path(Context context, const char *when) {
    const Allocator pairs[][2] = {
        {DEVICE, DEVICE}, {DEVICE, PAGEABLE},        {PAGEABLE, DEVICE},
        {POOL, VIRTUAL},  {MANAGED, VIRTUAL_CHUNKS},
    };
    const size_t sizes[] = {8, 4 * MIB};
    for (size_t pair = 0; pair < LENGTH(pairs); pair++)
        for (size_t size = 0; size < LENGTH(sizes); size++) {
            Allocator from = pairs[pair][0], to = pairs[pair][1];
            unsigned seed = begin_row("%s to %s, %zu bytes, %s", allocator_names[from],
                                      allocator_names[to], sizes[size], when);
            checked_transfer(from, to, context, sizes[size], seed);
        }
}

/* Leaves every context destroyed, for MPI_Finalize to cope with, so it runs last. */
CASE(context_lifetime) {
    const char *resets[] = {"after the sender's reset", "after the receiver's reset",
                            "after both reset"};
    const char *destroys[] = {"after the sender destroyed its context",
                              "after the receiver destroyed its context",
                              "after both destroyed theirs"};
    MUST(cuCtxSetCurrent(NULL));
    use_every_path(primary, "before any reset");
    for (int who = 0; who < 3; who++) {
        if (who != !rank) {
            MUST(cuDevicePrimaryCtxReset(0));
            primary = retain_primary(0);
        }
        use_every_path(primary, resets[who]);
    }

    Context user = create_context(0);
    use_every_path(user, "under a user context");
    for (int who = 0; who < 3; who++) {
        if (who != !rank) {
            MUST(cuCtxDestroy(user));
            user = create_context(0);
        }
        use_every_path(user, destroys[who]);
    }
    MUST(cuCtxDestroy(user));
    MUST(cuDevicePrimaryCtxReset(0));

    unsigned seed = begin_row("host memory after the last reset"), message = rank == 0 ? seed : 0;
    int active;
    transfer(0, (Address)&message, sizeof message, 0);
    verify(message == seed, "received %u, not %u", message, seed);
    MUST(cuDevicePrimaryCtxGetState(0, &(unsigned){0}, &active));
    verify(!active, "the library brought the primary context back");
}
