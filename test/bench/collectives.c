/* MPI collectives on any number of ranks, with the arguments and output of patterns.c. BYTES is the
 * vector for allreduce and each peer's share for alltoall. The first and last elements change on
 * every step and are checked; all are checked before and after the clock runs. */
#include "bench.h"

#include <mpi.h>
#include <string.h>

static int ranks, count, stride;
static int64_t *outgoing, *incoming, steps;

static int64_t element(int from, int to, int index)
{
    return steps + 3 * from + 1000 * to + 1000000LL * index;
}

static void allreduce(void)
{
    steps++;
    for (int i = 0; i < count; i += stride)
        outgoing[i] = element(rank, 0, i);
    MPI_Allreduce(outgoing, incoming, count, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i += stride)
        REQUIRE(2 * incoming[i] == ranks * (element(0, 0, i) + element(ranks - 1, 0, i)),
                "wrong sum at %d", i);
}

static void alltoall(void)
{
    steps++;
    for (int peer = 0; peer < ranks; peer++)
        for (int i = 0; i < count; i += stride)
            outgoing[(size_t)peer * count + i] = element(rank, peer, i);
    MPI_Alltoall(outgoing, count, MPI_INT64_T, incoming, count, MPI_INT64_T, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; peer++)
        for (int i = 0; i < count; i += stride)
            REQUIRE(incoming[(size_t)peer * count + i] == element(peer, rank, i),
                    "wrong element %d from rank %d", i, peer);
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 3, "usage: %s host SECONDS allreduce|alltoall:BYTES...", argv[0]);
    link_start();
    link_open();
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (rank == 0)
        print_libraries();
    for (int i = 3; i < argc; i++) {
        size_t size;
        void (*step)(void) = sscanf(argv[i], "allreduce:%zu", &size) == 1  ? allreduce
                             : sscanf(argv[i], "alltoall:%zu", &size) == 1 ? alltoall
                                                                           : NULL;
        REQUIRE(step && size % 8 == 0, "'%s' is not a collective of whole 8-byte words", argv[i]);
        count = size / 8;
        outgoing = buffer_new(size * ranks);
        incoming = buffer_new(size * ranks);

        stride = 1;
        step();
        stride = count > 1 ? count - 1 : 1;
        struct sample sample = measure(step, atof(argv[2]));
        stride = 1;
        step();

        buffer_free(outgoing);
        buffer_free(incoming);
        if (rank == 0)
            print_sample(argv[i], sample, 1);
    }
    link_close();
    return 0;
}
