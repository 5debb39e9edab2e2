/* MPI collectives of doubles on any number of ranks, with the arguments and output of patterns.c. BYTES
 * is the vector, or each rank's block for reducescatter and alltoall. On the host the first and last
 * elements change on every step and are checked; all are checked before and after the clock runs. */
#include "bench.h"

#include <mpi.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

static int ranks, count;
static double *outgoing, *incoming, steps;

static void barrier(void) { MPI_Barrier(WORLD); }

static void duplicate(void)
{
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Comm_free(&copy);
}

static void allreduce(void) { MPI_Allreduce(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, WORLD); }

static void iallreduce(void)
{
    MPI_Request request;
    MPI_Iallreduce(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void reduce(void) { MPI_Reduce(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, 0, WORLD); }

static void reducescatter(void)
{
    MPI_Reduce_scatter_block(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, WORLD);
}

static void alltoall(void)
{
    MPI_Alltoall(outgoing, count, MPI_DOUBLE, incoming, count, MPI_DOUBLE, WORLD);
}

static const struct collective {
    const char *name;
    void (*call)(void);
    /* Whether its input, and its output, have a block for each rank. */
    bool scatters, gathers;
} COLLECTIVES[] = {
    {"barrier", barrier, 0, 0},       {"dup", duplicate, 0, 0},
    {"allreduce", allreduce, 0, 0},   {"iallreduce", iallreduce, 0, 0},
    {"reduce", reduce, 0, 0},         {"reducescatter", reducescatter, 1, 0},
    {"alltoall", alltoall, 1, 1},     {0},
}, *chosen;

static double element(int from, int to, int index) { return steps + 3 * from + 1e3 * to + 1e6 * index; }

static void fill(double *input, int stride)
{
    steps++;
    for (int to = 0; to < (chosen->scatters ? ranks : 1); to++)
        for (int i = 0; i < count; i += stride)
            input[(size_t)to * count + i] = element(rank, to, i);
}

static void check(const double *output, int stride)
{
    int to = chosen->scatters ? rank : 0;
    if (chosen->call == reduce && rank != 0)
        return;
    for (int from = 0; from < (chosen->gathers ? ranks : 1); from++)
        for (int i = 0; i < count; i += stride) {
            double sum = ranks * (element(0, to, i) + element(ranks - 1, to, i)) / 2;
            REQUIRE(output[(size_t)from * count + i] == (chosen->gathers ? element(from, to, i) : sum),
                    "wrong element %d of block %d", i, from);
        }
}

static void step(void)
{
    int stride = count > 1 ? count - 1 : 1;
    fill(outgoing, stride);
    chosen->call();
    check(incoming, stride);
}

static void check_all(size_t given, size_t room)
{
    double *copy = on_device ? malloc(given + 1) : NULL;
    fill(copy ? copy : outgoing, 1);
    if (copy)
        buffer_copy(outgoing, copy, given);
    chosen->call();
    if (copy)
        buffer_copy(copy, incoming, room);
    check(copy ? copy : incoming, 1);
    free(copy);
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 3, "usage: %s host|gpu SECONDS COLLECTIVE:BYTES...", argv[0]);
    link_start();
    if (!strcmp(argv[1], "gpu"))
        buffer_use_device();
    link_open();
    MPI_Comm_size(WORLD, &ranks);
    if (rank == 0)
        print_libraries();
    for (int i = 3; i < argc; i++) {
        char name[32] = "";
        size_t size = 1;
        sscanf(argv[i], "%31[a-z]:%zu", name, &size);
        for (chosen = COLLECTIVES; chosen->name && strcmp(chosen->name, name);)
            chosen++;
        REQUIRE(chosen->name && size % 8 == 0, "'%s' is not a collective of whole doubles", argv[i]);
        size_t given = size * (chosen->scatters ? ranks : 1), room = size * (chosen->gathers ? ranks : 1);
        count = size / 8;
        outgoing = buffer_new(given);
        incoming = buffer_new(room);

        check_all(given, room);
        struct sample sample = measure(on_device || !size ? chosen->call : step, atof(argv[2]));
        check_all(given, room);

        buffer_free(outgoing);
        buffer_free(incoming);
        if (rank == 0)
            print_sample(argv[i], sample, 1);
    }
    link_close();
    return 0;
}
