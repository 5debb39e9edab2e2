/* Shows from the kernel's counters which way messages go. Run by two-hosts, whose namespaces carry
 * no other traffic, with ranks 0 and 1 on one host and ranks 2 and 3 on the other. */
#include <mpi.h>
#include <string.h>

#include "ranks.h"

enum { SIZE = 16 << 20 };

/* Bytes received on this host by loopback, or by every other interface. */
static long received(int by_loopback)
{
    char line[512], name[32];
    long bytes, total = 0;
    FILE *counters = fopen("/proc/net/dev", "r");
    CHECK(counters);
    while (fgets(line, sizeof line, counters))
        if (sscanf(line, " %31[^:]: %ld", name, &bytes) == 2 &&
            (strcmp(name, "lo") == 0) == by_loopback)
            total += bytes;
    fclose(counters);
    return total;
}

static void exchange_with(int peer)
{
    unsigned char *out = pattern(SIZE, rank), *in = zeroed(SIZE);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(out, SIZE, MPI_BYTE, peer, 0, in, SIZE, MPI_BYTE, peer, 0, WORLD,
                 MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, SIZE, peer));
    MPI_Barrier(WORLD);
    free(out);
    free(in);
}

int main(void)
{
    start_mpi(MPI_THREAD_SINGLE);
    CHECK(ranks == 4);
    exchange_with(rank ^ 1);
    CHECK(received(0) + received(1) < SIZE / 4);
    exchange_with(rank ^ 2);
    CHECK(received(0) >= 2 * SIZE);
    return MPI_Finalize();
}
