/* What the cases on the host and their kernels share. */
#pragma once
#include <ucr_device.h>

/* The ping-pong has a block for each size from 4 B to 4 MiB with thread 0 as its team, and then
   again with the whole block. */
enum { SIZES = 6, LARGEST = 4 << 20 };
#define SIZE_OF_BLOCK(block) (4u << 4 * ((block) % SIZES))

/* In host memory. */
typedef struct {
    int failed_line;
    unsigned stale[2 * SIZES]; /* whether each block saw an element of the wrong pattern */
    unsigned long long nanoseconds;
} Results;

/* Every kernel's one argument. */
typedef struct {
    ucr_device_communicator_t communicator;
    ucr_device_window_t window, other;
    Results *results;
    unsigned long long mapped; /* a bit for each rank that should be */
    ucr_endpoint_t endpoint;
    unsigned rounds[2 * SIZES];
    unsigned choice;
} Arguments;
