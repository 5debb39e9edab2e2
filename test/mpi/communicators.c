/* Collectives on many communicators, and on those that UCC's interface does not serve: `communicators CASE`. */
#include <mpi.h>

#include "memory_use.h"
#include "ranks.h"
#include <mpi-ext.h>
#include <pthread.h>
#include <string.h>

static char *program;

static void check_sum(MPI_Comm comm, int salt)
{
    int me, size, sum;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    MPI_Allreduce(&(int){me + salt}, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == size * (size - 1) / 2 + size * salt);
}

static double shared_bytes(void) { return stated("/proc/self/status", "RssShmem:"); }

CASE(many)
{
    enum { MANY = 2000, LONG = 200000 };
    static MPI_Comm comms[MANY];
    static MPI_Request requests[MANY];
    static int sums[MANY], data[LONG];
    double shared = shared_bytes();
    for (int i = 0; i < MANY; i++)
        MPI_Comm_dup(WORLD, comms + i);
    CHECK(shared_bytes() < shared + MIB);

    /* Neighbours start them in opposite orders. */
    for (int i = 0; i < MANY; i++) {
        int at = rank % 2 ? i : MANY - 1 - i;
        sums[at] = at;
        MPI_Iallreduce(MPI_IN_PLACE, sums + at, 1, MPI_INT, MPI_SUM, comms[at], requests + at);
    }
    MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MANY; i++) {
        CHECK(sums[i] == ranks * i);
        MPI_Comm_free(comms + i);
    }

    /* A lane has less than 1 MiB, and a rank reads those of its host. It has 32. */
    for (int i = 0; i < 200; i++) {
        MPI_Comm_dup(WORLD, comms + i);
        data[0] = data[LONG - 1] = ranks * i + rank;
        MPI_Allreduce(MPI_IN_PLACE, data, LONG, MPI_INT, MPI_MAX, comms[i]);
        CHECK(data[0] == ranks * (i + 1) - 1 && data[LONG - 1] == data[0]);
    }
    CHECK(shared_bytes() < shared + ranks * 32 * MIB);
    for (int i = 0; i < 200; i++)
        MPI_Comm_free(comms + i);

    /* Each takes the id and the lane of the last, which the root may still be reading. */
    for (int i = 0; i < 300; i++) {
        int sum = -1;
        MPI_Comm_dup(WORLD, comms);
        MPI_Reduce(&i, &sum, 1, MPI_INT, MPI_SUM, i % ranks, *comms);
        CHECK(sum == (rank == i % ranks ? ranks * i : -1));
        MPI_Comm_free(comms);
    }
}

static void *sum_often(void *comm)
{
    for (int i = 0; i < 300; i++) {
        MPI_Request request;
        MPI_Ibarrier(*(MPI_Comm *)comm, &request);
        check_sum(*(MPI_Comm *)comm, i);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return NULL;
}

CASE(threads)
{
    MPI_Comm comms[3];
    pthread_t running[3];
    for (int i = 0; i < 3; i++)
        MPI_Comm_dup(WORLD, comms + i);
    for (int i = 0; i < 3; i++)
        MUST(pthread_create(running + i, NULL, sum_often, comms + i));
    for (int i = 0; i < 3; i++)
        pthread_join(running[i], NULL);
}

static void keep_first(void *from, void *to, int *count, MPI_Datatype *type)
{
    CHECK(*type == MPI_INT);
    memcpy(to, from, *count * sizeof(int));
}

CASE(kinds)
{
    MPI_Comm half, inter, merged;
    MPI_Request request;
    MPI_Op op;
    int got, others;
    MPI_Op_create(keep_first, 0, &op);
    MPI_Allreduce(&(int){rank + 5}, &got, 1, MPI_INT, op, WORLD);
    CHECK(got == 5);

    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &inter);
    MPI_Comm_remote_size(inter, &others);
    MPI_Allreduce(&(int){1}, &got, 1, MPI_INT, MPI_SUM, inter);
    CHECK(got == others);
    MPI_Intercomm_merge(inter, rank % 2, &merged);
    check_sum(merged, 1);
    check_sum(half, 2);

    /* A rank in a collective still serves the messages that another waits for before it joins. */
    int size = 1 << 22;
    unsigned char *bytes = rank == 0 ? zeroed(size) : pattern(size, 3);
    if (rank == 0)
        MPI_Irecv(bytes, size, MPI_BYTE, 1, 0, WORLD, &request);
    else if (rank == 1)
        MPI_Ssend(bytes, size, MPI_BYTE, 0, 0, WORLD);
    check_sum(WORLD, 3);
    if (rank == 0)
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(has_pattern(bytes, size, 3));
}

/* Open MPI makes the copy with non-blocking reductions of its own, which it starts as it progresses.
 * So they fall among the program's blocking ones differently on each rank. */
CASE(idup)
{
    for (int i = 0; i < 20; i++) {
        MPI_Comm copy;
        MPI_Request request;
        MPI_Comm_idup(WORLD, &copy, &request);
        for (int done, tests = rank == i % ranks ? 1000 : 0; tests > 0; tests--)
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        check_sum(WORLD, i);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        check_sum(copy, i);
        MPI_Comm_free(&copy);
    }
}

/* An agreement has no order among the collectives, but Open MPI makes it a non-blocking reduction. */
CASE(agree)
{
    for (int first = 0; first < ranks; first++) {
        MPI_Request request;
        int flags = ~(1 << rank);
        if (rank == first)
            MPIX_Comm_iagree(WORLD, &flags, &request);
        check_sum(WORLD, first);
        if (rank != first)
            MPIX_Comm_iagree(WORLD, &flags, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(flags == -(1 << ranks));
    }
}

/* The standard forbids it, but it is harmless without UCR. */
CASE(unfinished)
{
    MPI_Request request;
    check_sum(WORLD, 1);
    if (rank != 0)
        MPI_Ibarrier(WORLD, &request);
}

/* Open MPI has no way to return the error, so the job must end before the call does. */
static void differ(bool is_started)
{
    int data[2] = {1, 1}, count = rank == 1 ? 2 : 1;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (is_started)
        MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, WORLD, &request);
    else
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    printf("rank %d went on with the sum %d\n", rank, *data);
}

CASE(differing) { differ(false); }

CASE(differing_started) { differ(true); }

/* Ranks 1 of the parents and 0 of the children look, to each, like a communicator of their own job. */
CASE(spawn)
{
    MPI_Comm inter, merged, pair;
    MPI_Comm_get_parent(&inter);
    int is_child = inter != MPI_COMM_NULL;
    if (!is_child)
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 2, MPI_INFO_NULL, 0, WORLD, &inter,
                       MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(inter, is_child, &merged);
    check_sum(merged, 1);
    MPI_Comm_split(merged, rank == !is_child, 0, &pair);
    check_sum(pair, 2);
    MPI_Comm_free(&pair);
    MPI_Comm_split(merged, is_child, 0, &pair);
    check_sum(pair, 3);
    check_sum(WORLD, 4);
    MPI_Comm_free(&pair);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

/* More than 2^31 elements. */
CASE(huge)
{
    size_t each = ((size_t)1 << 31) / ranks + 4099;
    unsigned char *input = pattern(each * ranks, 0), *output = zeroed(each);
    MPI_Reduce_scatter_block(input, output, each, MPI_UINT8_T, MPI_SUM, WORLD);
    for (size_t at = 0; at < each; at++)
        CHECK(output[at] == (unsigned char)(ranks * input[rank * each + at]));
}

int main(int argc, char **argv)
{
    const Case **chosen = choose_cases(argv + 1);
    CHECK(argc == 2);
    program = argv[0];
    start_mpi(strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE);
    return run_ranks(chosen);
}
