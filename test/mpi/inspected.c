/* Jobs for inspection.py to look into: `inspected CASE FOLDER`. Each rank leaves its process id in FOLDER. */
#include <mpi.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "ranks.h"

enum { LONG = 4 << 20 };

static const char *folder;

static const char *in_folder(const char *name)
{
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static void receive(int source, int tag, MPI_Comm comm)
{
    int word;
    MPI_Recv(&word, 1, MPI_INT, source, tag, comm, MPI_STATUS_IGNORE);
}

static int sum(int own)
{
    MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT, MPI_SUM, WORLD);
    return own;
}

static void wrong_tag(MPI_Comm comm)
{
    int own;
    MPI_Comm_rank(comm, &own);
    if (own == 0)
        receive(1, 12, comm);
    if (own == 1)
        MPI_Send("classified payload", 18, MPI_CHAR, 0, 11, comm);
}

/* A ring with checked data of each protocol, in which the ranks take turns at being late. */
static void healthy(void)
{
    for (int round = 0; !sum(access(in_folder("enough"), F_OK) == 0); round++) {
        int size = 1 << round % 21;
        unsigned char *out = pattern(size, round + rank), *in = zeroed(size);
        if (round % 100 == rank)
            usleep(round == 0 ? 2500000 : 20000);
        MPI_Sendrecv(out, size, MPI_BYTE, next_rank(), 1, in, size, MPI_BYTE, previous_rank(), 1, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, size, round + previous_rank()));
        free(out), free(in);
    }
}

/* Each rank sends each higher one these lengths, and the next rank a burst that is received late. */
static void traffic(void)
{
    enum { BURST = 400, EACH = 1000 };
    const int sizes[] = {0, 8, 3000, 70000, LONG / 4 + rank};
    unsigned char *out = zeroed(LONG), *in = zeroed(LONG);
    MPI_Request burst[BURST];
    for (int from = 0; from < rank; from++)
        for (int i = 0; i < LENGTH(sizes); i++)
            MPI_Recv(in, LONG, MPI_BYTE, from, 1, WORLD, MPI_STATUS_IGNORE);
    for (int to = rank + 1; to < ranks; to++)
        for (int i = 0; i < LENGTH(sizes); i++)
            (to % 2 ? MPI_Send : MPI_Ssend)(out, sizes[i], MPI_BYTE, to, 1, WORLD);
    for (int i = 0; i < BURST; i++)
        MPI_Isend(out, EACH, MPI_BYTE, next_rank(), 2, WORLD, &burst[i]);
    MPI_Sendrecv(out, 1, MPI_BYTE, next_rank(), 3, in, 1, MPI_BYTE, previous_rank(), 3, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < BURST; i++)
        MPI_Recv(in, EACH, MPI_BYTE, previous_rank(), 2, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < BURST; i++)
        MPI_Wait(&burst[i], MPI_STATUS_IGNORE);
}

static void run(const char *name)
{
    if (!strcmp(name, "wrong-tag")) {
        wrong_tag(WORLD);
    } else if (!strcmp(name, "wrong-tag-reversed")) {
        MPI_Comm reversed;
        MPI_Comm_split(WORLD, 0, -rank, &reversed);
        wrong_tag(reversed);
    } else if (!strcmp(name, "both-send")) {
        if (rank < 2) {
            MPI_Send(zeroed(LONG), LONG, MPI_BYTE, 1 - rank, 5, WORLD);
            MPI_Recv(zeroed(LONG), LONG, MPI_BYTE, 1 - rank, 5, WORLD, MPI_STATUS_IGNORE);
        }
    } else if (!strcmp(name, "skips")) {
        for (int step = 0; step < (rank == 2 ? 4 : 5); step++)
            sum(step);
    } else if (!strcmp(name, "stopped")) {
        if (rank == 2)
            raise(SIGSTOP);
        receive(2, 7, WORLD);
    } else if (!strcmp(name, "computes")) {
        for (volatile int work = 0; rank == 2; work = !work) {}
        sum(1);
    } else if (!strcmp(name, "healthy")) {
        healthy();
    } else if (!strcmp(name, "traffic")) {
        traffic();
    } else {
        CHECK(!strcmp(name, "nothing"));
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    start_mpi(MPI_THREAD_SINGLE);
    /* No rank outlives its test by long. */
    alarm(600);
    char name[32];
    folder = argv[2];
    snprintf(name, sizeof name, "%d-%d.rank", rank, getpid());
    FILE *file = fopen(in_folder(name), "w");
    CHECK(file && !fclose(file));
    run(argv[1]);
    MPI_Finalize();
}
