/* How peers' memory is mapped, and what copies it. The counts come from the stand-in. */
#include "buffers.h"
#include <stdio.h>
#include <unistd.h>

CASE(large_pool) {
    unsigned seed = begin_row("parts of a pool of 30 GiB, with a pause");
    Address pool, part = (30 << 10) * MIB - 2 * MIB;
    Buffer seen = allocate(PINNED, primary, 0, MIB);
    MUST(cuMemAlloc(&pool, part + 2 * MIB));
    for (int round = 0; round < 8; round++, part /= 2) {
        if (round == 4) usleep(2000000);
        MUST(cuMemcpy(pool + part, (Address)pattern(seed + round + rank), MIB));
        exchange(pool + part, pool + part + MIB, MIB);
        MUST(cuMemcpy(seen.address, pool + part + MIB, MIB));
        verify_bytes("the message", (void *)seen.address, pattern(seed + round + !rank), MIB);
    }
    /* One rank may have issued the copies in both directions. */
    long opened = stand_in_count("cuIpcOpenMemHandle_v2_calls"), most;
    MPI_Allreduce(&opened, &most, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    if (opened < 0) puts("skip the count of mappings: only the stand-in has it");
    else verify(most == 1, "a rank mapped its peer's pool %ld times", most);
}

/* More than the GPU has, faster than any timer. */
CASE(freeing_loop) {
    size_t size = free_mib() / 16 * MIB;
    for (int round = 0; round < 64; round++) {
        begin_row("allocation %d is sent and freed", round);
        Address buffer;
        MUST(cuMemAlloc(&buffer, size));
        transfer(0, buffer, 8, 0);
        MUST(cuMemFree(buffer));
        usleep(5000);
    }
}

CASE(unmappable) {
    const Allocator allocators[] = {POOL, MANAGED, VIRTUAL_EXPORTABLE, DEVICE};
    for (size_t from = 0; from < LENGTH(allocators); from++)
        for (size_t to = 0; to < LENGTH(allocators); to++) {
            unsigned seed = begin_row("%s to %s", allocator_names[allocators[from]],
                                      allocator_names[allocators[to]]);
            checked_transfer(allocators[from], allocators[to], primary, 4 * MIB + 1, seed);
        }
}

/* Bursts of short messages between two GPUs go by the copy engines, and take no room from kernels. */
CASE(all_devices) {
    enum { COUNT = 16 };
    for (int step = 1; step < device_count; step++)
        for (int from = 0; from < device_count; from++) {
            int to = (from + step) % device_count;
            unsigned seed = begin_row("a burst from GPU %d to GPU %d", from, to);
            Buffer buffer = allocate(DEVICE, retain_primary(rank ? to : from), 0, 64 * COUNT);
            MPI_Request requests[COUNT];
            prepare(buffer, seed);
            for (int at = 0; at < COUNT; at++) {
                char *part = (char *)buffer.address + 64 * at;
                if (rank) MPI_Irecv(part, 64, MPI_BYTE, 0, 0, MPI_COMM_WORLD, requests + at);
                else MPI_Isend(part, 64, MPI_BYTE, 1, 0, MPI_COMM_WORLD, requests + at);
            }
            MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
            check(buffer, seed);
            release(buffer);
        }
    long launches = stand_in_count("cuLaunchKernel_calls");
    if (launches < 0) puts("skip the count of kernels: only the stand-in has it");
    else verify(launches == 0, "%ld kernels copied between GPUs", launches);
}
