/* Running a case on each rank, and launching its kernels. */
#pragma once
#include <ucr_group.h>

#include "../harness/cases.h"
#include "arguments.h"

enum { MOST_RANKS = 8 };

typedef struct {
    ucr_group_h group;
    int rank, size;
    /* launch() clears the results that these point to. */
    Arguments arguments;
    struct Stream *stream;
} Rank;

/* The rank of the calling thread. */
extern _Thread_local Rank *self;
/* Whether the ranks should map each other. */
extern bool is_mapped;

#define SUCCEEDS(call) CHECK((call) == UCR_OK)
/* The call gives `result`, with a message that has `text`. */
#define FAILS(call, result, text) CHECK((call) == result && strstr(ucr_last_error(), text))

/* Runs a kernel to its end, and checks that all its checks held. */
void launch(const char *kernel, unsigned blocks, unsigned threads);

/* Destroys the CUDA context, after which no kernel runs. Every rank calls it. */
void reset_gpu(void);
