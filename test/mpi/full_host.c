/* Many ranks on one host, and ranks that compute between messages. All data is checked.
 *
 *   full_host all-to-all BYTES ROUNDS    everyone sends everyone BYTES, once and then ROUNDS times
 *   full_host computing MICROSECONDS     rank 0 computes before each round trip of 8 bytes
 *   full_host absent ROUNDS              rank 1 adds to a word of rank 0, which has just left the library
 *   full_host sends-first BYTES COUNT    two ranks each send COUNT messages before they receive any
 *
 * Rank 0 prints a line "figure NAME VALUE" for each result. Times are in seconds and memory in bytes. */
#define _GNU_SOURCE
#include <dirent.h>
#include <mpi.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "memory_use.h"
#include "ranks.h"

static void report(const char *name, double value)
{
    if (rank == 0)
        printf("figure %s %.9g\n", name, value);
}

static double over_ranks(MPI_Op operation, double mine)
{
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, operation, WORLD);
    return mine;
}

static int descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* How often the process's other threads have gone to sleep. */
static double wake_ups(void)
{
    struct rusage all, mine;
    getrusage(RUSAGE_THREAD, &mine);
    getrusage(RUSAGE_SELF, &all);
    return all.ru_nvcsw - mine.ru_nvcsw;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count)
{
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static void compute(double seconds)
{
    for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end;)
        continue;
}

/* What goes to each rank starts a word further on, so a message that goes astray shows. */
static void exchange(long *out, long *in, long words, long round, MPI_Request *requests)
{
    for (long at = 0; at < words + ranks; at++)
        out[at] = ((long)rank << 40 | round << 24) + at;
    for (int step = 0; step < ranks; step++) {
        int from = (rank + ranks - step) % ranks, to = (rank + step) % ranks;
        MPI_Irecv(in + from * words, words, MPI_LONG, from, 0, WORLD, &requests[2 * step]);
        MPI_Isend(out + to, words, MPI_LONG, to, 0, WORLD, &requests[2 * step + 1]);
    }
    MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    for (long from = 0; from < ranks; from++)
        for (long at = 0; at < words; at++)
            CHECK(in[from * words + at] == (from << 40 | round << 24) + rank + at);
}

static void all_to_all(long bytes, long rounds)
{
    long words = bytes / sizeof(long);
    long *out = (long *)zeroed((words + ranks) * sizeof(long)), *in = (long *)zeroed(bytes * ranks);
    MPI_Request *requests = (MPI_Request *)zeroed(2 * ranks * sizeof *requests);
    double start = MPI_Wtime();
    exchange(out, in, words, 0, requests);
    MPI_Barrier(WORLD);
    double connected = MPI_Wtime(), woken = wake_ups();
    for (long round = 1; round <= rounds; round++)
        exchange(out, in, words, round, requests);
    MPI_Barrier(WORLD);
    double took = MPI_Wtime() - connected, rate = (wake_ups() - woken) / took;
    report("first", connected - start);
    report("round", took / rounds);
    report("wake-ups", over_ranks(MPI_SUM, rate) / ranks);
    report("memory", over_ranks(MPI_SUM, stated("/proc/self/smaps_rollup", "Pss:") +
                                             stated("/proc/self/status", "VmPTE:")));
    report("shared", over_ranks(MPI_SUM, stated("/proc/self/smaps_rollup", "Pss_Shmem:")));
    report("descriptors", over_ranks(MPI_MAX, descriptors()));
}

static void computing(long microseconds)
{
    enum { ROUNDS = 300 };
    double times[ROUNDS], begin = MPI_Wtime(), woken = wake_ups();
    for (long round = 0; round < ROUNDS; round++) {
        long word = round;
        compute(rank == 0 ? microseconds * 1e-6 : 0);
        double start = MPI_Wtime();
        for (int sender = 0; sender < 2; sender++) {
            if (rank == sender)
                word++, MPI_Send(&word, 1, MPI_LONG, !rank, 0, WORLD);
            else
                MPI_Recv(&word, 1, MPI_LONG, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        }
        times[round] = MPI_Wtime() - start;
        CHECK(word == round + 2);
    }
    report("wake-ups", (wake_ups() - woken) / (MPI_Wtime() - begin));
    report("round", median(times, ROUNDS));
}

static void absent(long rounds)
{
    static volatile long word;
    long one = 1, before;
    double *times = (double *)zeroed(rounds * sizeof *times);
    MPI_Win window;
    MPI_Win_create((void *)&word, sizeof word, sizeof word, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    for (long round = 0; round < rounds; round++) {
        for (int call = 0; call < 100; call++)
            MPI_Barrier(WORLD);
        while (rank == 0 && word == round)
            usleep(100);
        if (rank == 1) {
            compute(1e-3);
            double start = MPI_Wtime();
            MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
            MPI_Win_flush(0, window);
            times[round] = MPI_Wtime() - start;
            CHECK(before == round);
        }
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    report("round", over_ranks(MPI_MAX, median(times, rounds)));
    report("slowest", over_ranks(MPI_MAX, times[rounds - 1]));
}

static void sends_first(long bytes, long count)
{
    long *message = (long *)zeroed(bytes);
    double start = MPI_Wtime();
    for (*message = 0; *message < count; ++*message)
        MPI_Send(message, bytes, MPI_BYTE, !rank, 0, WORLD);
    for (long number = 0; number < count; number++) {
        MPI_Recv(message, bytes, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(*message == number);
    }
    report("round", over_ranks(MPI_MAX, MPI_Wtime() - start));
}

int main(int argc, char **argv)
{
    start_mpi(MPI_THREAD_SINGLE);
    CHECK(argc > 2);
    long first = atol(argv[2]), second = argc > 3 ? atol(argv[3]) : 0;
    int has_two = first >= 8 && first % 8 == 0 && second > 0, is_pair = ranks == 2 && first > 0;
    if (strcmp(argv[1], "all-to-all") == 0 && has_two)
        all_to_all(first, second);
    else if (strcmp(argv[1], "computing") == 0 && is_pair)
        computing(first);
    else if (strcmp(argv[1], "absent") == 0 && is_pair)
        absent(first);
    else if (strcmp(argv[1], "sends-first") == 0 && is_pair && has_two)
        sends_first(first, second);
    else
        FAIL("the arguments name no case for %d ranks", ranks);
    return MPI_Finalize();
}
