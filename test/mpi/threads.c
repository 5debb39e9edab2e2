/* MPI_THREAD_MULTIPLE: eight threads in each rank communicate at once. */
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

#include "ranks.h"

enum { THREADS = 8, ROUNDS = 12, POOLED = 24, LARGEST = 300000 };
static const int SIZES[] = {8, 3000, 20000, LARGEST};

static MPI_Comm own_communicator[THREADS], pool;
static atomic_int times_received[THREADS * POOLED];
static MPI_Request handed_over[THREADS];
static int handed_over_value[THREADS];
static pthread_barrier_t all_threads;

static void exchanges_with_its_twin(int thread)
{
    for (int round = 0; round < ROUNDS; round++) {
        int size = SIZES[(round + thread) % LENGTH(SIZES)], seed = thread * ROUNDS + round;
        unsigned char *out = pattern(size, seed + rank), *in = zeroed(size);
        MPI_Sendrecv(out, size, MPI_BYTE, next_rank(), thread, in, size, MPI_BYTE, previous_rank(),
                     thread, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, size, seed + previous_rank()));
        free(out);
        free(in);
    }
}

/* Any thread may take any message; main checks that each was taken once. */
static void takes_from_a_shared_pool(int thread)
{
    unsigned char *out[POOLED], *in = zeroed(LARGEST);
    MPI_Request requests[POOLED];
    MPI_Status statuses[POOLED], status;
    for (int i = 0; i < POOLED; i++) {
        int tag = thread * POOLED + i, size = SIZES[tag % LENGTH(SIZES)];
        out[i] = pattern(size, tag);
        MPI_Isend(out[i], size, MPI_BYTE, next_rank(), tag, pool, &requests[i]);
    }
    for (int i = 0; i < POOLED; i++) {
        if (i % 2) {
            MPI_Recv(in, LARGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, pool, &status);
        } else {
            MPI_Message message;
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, pool, &message, &status);
            MPI_Mrecv(in, LARGEST, MPI_BYTE, &message, &status);
        }
        CHECK(has_pattern(in, SIZES[status.MPI_TAG % LENGTH(SIZES)], status.MPI_TAG));
        times_received[status.MPI_TAG]++;
    }
    MPI_Waitall(POOLED, requests, statuses);
    for (int i = 0; i < POOLED; i++)
        free(out[i]);
    free(in);
}

static void completes_another_threads_request(int thread)
{
    int other = (thread + 1) % THREADS;
    MPI_Irecv(&handed_over_value[thread], 1, MPI_INT, previous_rank(), THREADS + thread, WORLD,
              &handed_over[thread]);
    pthread_barrier_wait(&all_threads);
    MPI_Ssend(&thread, 1, MPI_INT, next_rank(), THREADS + thread, WORLD);
    MPI_Wait(&handed_over[other], MPI_STATUS_IGNORE);
    CHECK(handed_over_value[other] == other);
}

static void reduces_on_its_own_communicator(int thread)
{
    int sum = thread + rank;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, own_communicator[thread]);
    CHECK(sum == ranks * thread + ranks * (ranks - 1) / 2);
}

static void *run(void *argument)
{
    int thread = (int)(size_t)argument;
    exchanges_with_its_twin(thread);
    takes_from_a_shared_pool(thread);
    completes_another_threads_request(thread);
    reduces_on_its_own_communicator(thread);
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    start_mpi(MPI_THREAD_MULTIPLE);
    pthread_barrier_init(&all_threads, NULL, THREADS);
    MPI_Comm_dup(WORLD, &pool);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &own_communicator[i]);
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);

    for (int tag = 0; tag < THREADS * POOLED; tag++)
        CHECK(times_received[tag] == 1);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&own_communicator[i]);
    MPI_Comm_free(&pool);
    return MPI_Finalize();
}
