/* Assertions and recognisable data for the MPI and OpenSHMEM tests. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

static int rank, ranks;

/* The launcher ends the other ranks when one exits with an error. */
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "rank %d: %s:%d: in %s: failed: %s\n", rank, __FILE__, __LINE__,       \
                    __func__, #condition);                                                         \
            _Exit(1);                                                                              \
        }                                                                                          \
    } while (0)

static inline int next_rank(void) { return (rank + 1) % ranks; }

static inline int previous_rank(void) { return (rank + ranks - 1) % ranks; }

/* The bytes have no short period, so a chunk that lands at the wrong offset shows. */
static inline unsigned char pattern_byte(size_t at, unsigned seed)
{
    return ((unsigned)at + seed * 7919u + 1) * 2654435761u >> 24;
}

static inline unsigned char *zeroed(size_t size)
{
    unsigned char *bytes = calloc(size + 1, 1);
    CHECK(bytes);
    return bytes;
}

static inline unsigned char *patterned(size_t size, unsigned seed)
{
    unsigned char *bytes = zeroed(size);
    for (size_t at = 0; at < size; at++)
        bytes[at] = pattern_byte(at, seed);
    return bytes;
}

static inline int has_pattern(const unsigned char *bytes, size_t size, unsigned seed)
{
    for (size_t at = 0; at < size; at++)
        if (bytes[at] != pattern_byte(at, seed))
            return 0;
    return 1;
}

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

static inline int count_of(MPI_Status *status, MPI_Datatype type)
{
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}
#endif
