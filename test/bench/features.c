/* MPI's one-sided calls and its other ways to send, on two ranks, with the arguments and output of
 * patterns.c. Both ranks do the same to each other at once. The data is checked after the clock runs. */
#include "bench.h"

#include <mpi.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

static int count;
/* `exposed` is this rank's window. It starts as zeros, and `mine` as numbers that tell the ranks apart. */
static long *mine, *theirs, *exposed, steps;
static MPI_Win window;
static MPI_Datatype every_other;
static MPI_Request standing[2];

static long element(int of_rank, int index) { return 1 + of_rank + 2L * index; }

static void create(MPI_Win *made)
{
    MPI_Win_create(exposed, count * sizeof(long), sizeof(long), MPI_INFO_NULL, WORLD, made);
}

static void winput(void)
{
    MPI_Put(mine, count, MPI_LONG, !rank, 0, count, MPI_LONG, window);
    MPI_Win_flush(!rank, window);
}

static void winget(void)
{
    MPI_Get(theirs, count, MPI_LONG, !rank, 0, count, MPI_LONG, window);
    MPI_Win_flush(!rank, window);
}

static void winadd(void)
{
    MPI_Accumulate(mine, count, MPI_LONG, !rank, 0, count, MPI_LONG, MPI_SUM, window);
    MPI_Win_flush(!rank, window);
    steps++;
}

static void winfetch(void)
{
    MPI_Get_accumulate(mine, count, MPI_LONG, theirs, count, MPI_LONG, !rank, 0, count, MPI_LONG,
                       MPI_SUM, window);
    MPI_Win_flush(!rank, window);
    steps++;
}

static void winfence(void)
{
    MPI_Put(mine, count, MPI_LONG, !rank, 0, count, MPI_LONG, window);
    MPI_Win_fence(0, window);
}

static void wincreate(void)
{
    MPI_Win made;
    create(&made);
    MPI_Win_lock(MPI_LOCK_SHARED, !rank, 0, made);
    MPI_Put(mine, count, MPI_LONG, !rank, 0, count, MPI_LONG, made);
    MPI_Win_unlock(!rank, made);
    MPI_Win_free(&made);
}

static void strided(void)
{
    MPI_Sendrecv(mine, 1, every_other, !rank, 0, theirs, 1, every_other, !rank, 0, WORLD,
                 MPI_STATUS_IGNORE);
}

static void persistent(void)
{
    MPI_Startall(2, standing);
    MPI_Waitall(2, standing, MPI_STATUSES_IGNORE);
}

static void synchronous(void)
{
    link_post_receive(theirs, count * sizeof(long), 0);
    MPI_Ssend(mine, count * sizeof(long), MPI_BYTE, !rank, 0, WORLD);
    link_wait_all();
}

static void probed(void)
{
    MPI_Message message;
    link_post_send(mine, count * sizeof(long), 0);
    MPI_Mprobe(MPI_ANY_SOURCE, 0, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(theirs, count * sizeof(long), MPI_BYTE, &message, MPI_STATUS_IGNORE);
    link_wait_all();
}

static const struct feature {
    const char *name;
    void (*step)(void);
    enum { NONE, LOCKED, FENCED } epoch;
    /* Where the other rank's numbers end up. */
    long **result;
} FEATURES[] = {
    {"winput", winput, LOCKED, &exposed},        {"winget", winget, LOCKED, &theirs},
    {"winadd", winadd, LOCKED, &exposed},        {"winfetch", winfetch, LOCKED, &exposed},
    {"winfence", winfence, FENCED, &exposed},    {"wincreate", wincreate, NONE, &exposed},
    {"strided", strided, NONE, &theirs},         {"persistent", persistent, NONE, &theirs},
    {"synchronous", synchronous, NONE, &theirs}, {"probed", probed, NONE, &theirs},
    {0},
};

static struct sample run(const struct feature *it, double seconds)
{
    long **buffers[] = {&mine, &theirs, &exposed};
    for (int i = 0; i < 3; i++)
        *buffers[i] = memset(buffer_new(2 * count * sizeof(long)), 0, 2 * count * sizeof(long));
    for (int i = 0; i < 2 * count; i++)
        mine[i] = element(rank, i);
    if (it->step == winget)
        memcpy(exposed, mine, count * sizeof(long));
    steps = 0;
    MPI_Type_vector(count, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Recv_init(theirs, count, MPI_LONG, !rank, 0, WORLD, &standing[0]);
    MPI_Send_init(mine, count, MPI_LONG, !rank, 0, WORLD, &standing[1]);
    if (it->epoch != NONE)
        create(&window);
    if (it->epoch == LOCKED)
        MPI_Win_lock_all(0, window);
    if (it->epoch == FENCED)
        MPI_Win_fence(0, window);

    struct sample sample = measure(it->step, seconds);

    if (it->epoch == LOCKED)
        MPI_Win_unlock_all(window);
    if (it->epoch != NONE)
        MPI_Win_free(&window);
    for (int i = 0, stride = 1 + (it->step == strided); i < count * stride; i += stride)
        REQUIRE((*it->result)[i] == element(!rank, i) * (steps ? steps : 1), "wrong element %d", i);
    MPI_Type_free(&every_other);
    for (int i = 0; i < 2; i++)
        MPI_Request_free(&standing[i]);
    for (int i = 0; i < 3; i++)
        buffer_free(*buffers[i]);
    return sample;
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 3 && !strcmp(argv[1], "host"), "usage: %s host SECONDS FEATURE:BYTES...", argv[0]);
    link_open();
    if (rank == 0)
        print_libraries();
    for (int i = 3; i < argc; i++) {
        const char *bytes = strchrnul(argv[i], ':');
        const struct feature *it = FEATURES;
        while (it->name && strncmp(it->name, argv[i], bytes - argv[i]))
            it++;
        count = *bytes ? atol(bytes + 1) / sizeof(long) : 0;
        REQUIRE(it->name && count > 0, "'%s' is not a feature and a size of 8 B or more", argv[i]);
        struct sample sample = run(it, atof(argv[2]));
        if (rank == 0)
            print_sample(argv[i], sample, 1);
    }
    link_close();
    return 0;
}
