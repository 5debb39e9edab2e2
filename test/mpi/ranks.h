/* The ranks of an MPI or OpenSHMEM test, each of which is one file that includes this. */
#pragma once
#include "../harness/cases.h"
#include "../harness/pattern.h"

static int rank, ranks;

void explain_failure(char *text, size_t size) { snprintf(text, size, "rank %d", rank); }

static inline int next_rank(void) { return (rank + 1) % ranks; }

static inline int previous_rank(void) { return (rank + ranks - 1) % ranks; }

#ifdef MPI_VERSION
#define WORLD MPI_COMM_WORLD

static inline void start_mpi(int thread_level)
{
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= thread_level);
}

/* Runs the cases on every rank, finalizes MPI and returns the exit status. */
static inline int run_ranks(const Case **chosen)
{
    int status = run_cases(chosen, (Suite){.seconds = 600, .is_quiet = rank > 0});
    return MPI_Finalize() || status;
}

static inline int count_of(MPI_Status *status, MPI_Datatype type)
{
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}
#endif
