/* The benchmark's parts. One set of traffic patterns (patterns.c) is linked with one link_*.c,
 * so a library and the floor under it move the same buffers under the same clock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

enum { MOST_POSTED = 16384 };

/* link_*.c: moves messages between ranks 0 and 1. The floors' links ignore tags and block. */
extern int rank;
/* Makes the ranks. It comes before CUDA, which does not survive a fork; link_open comes after. */
void link_start(void);
void link_open(void);
void link_close(void);
void link_send(const void *buffer, size_t size, int tag);
void link_receive(void *buffer, size_t size, int tag);
void link_post_send(const void *buffer, size_t size, int tag);
void link_post_receive(void *buffer, size_t size, int tag);
void link_wait_all(void);
/* Rank 0's value, on every rank. It is also a barrier. */
long link_share(long value);

/* pair.c: starts the two ranks where there is no mpirun. */
void pair_start(void);
void pair_write(const void *bytes, size_t size);
void pair_read(void *bytes, size_t size, void (*while_waiting)(void));
long pair_share(long value, void (*while_waiting)(void));
void pair_finish(void);

/* buffer.c: host memory from malloc, or GPU memory once buffer_use_device has been called. */
extern bool on_device;
void buffer_use_device(void);
void *buffer_new(size_t size);
void buffer_free(void *buffer);
void buffer_copy(void *to, const void *from, size_t size);
/* Runs an empty kernel and waits for it, which gives this process a turn on the GPU. */
void buffer_run_kernel(void);
void buffer_fill(void *buffer, size_t size, uint64_t seed);
void buffer_check(const void *buffer, size_t size, uint64_t seed);

/* measure.c */
/* Seconds per call of a step, and the least and most that a cache line took between ranks 0 and 1
 * meanwhile. Those are 0 unless UCR_TEST_LINE names a zeroed file for the line. */
struct sample {
    double seconds, least_line, most_line;
};
/* Times `step` for about `budget` seconds. Every rank calls it equally often. */
struct sample measure(void (*step)(void), double budget);
void print_sample(const char *name, struct sample sample, int messages);
/* Prints the UCX-named libraries that are mapped, so that the caller can tell what it measured. */
void print_libraries(void);
