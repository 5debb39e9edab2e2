/* Running a case on each rank, and launching its kernels. */
#pragma once
#include <stdbool.h>
#include <ucr_group.h>

#include "arguments.h"

enum { MOST_RANKS = 8 };

typedef struct {
    ucr_group_h group;
    int rank, size;
    /* launch() clears the results that these point to. */
    Arguments arguments;
    struct Stream *stream;
} Rank;

typedef struct {
    const char *name;
    void (*run)(Rank *);
} Case;

/* It ends with a null name. */
extern const Case CASES[];
/* Whether the ranks should map each other, and whether the whole counts are wanted. */
extern bool is_mapped, is_full;

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define SUCCEEDS(call) CHECK((call) == UCR_OK)
/* The call gives `result`, with a message that has `text`. */
#define FAILS(call, result, text) CHECK((call) == result && strstr(ucr_last_error(), text))
void check(bool condition, const char *text, const char *file, int line);

/* Runs a kernel to its end, and checks that all its checks held. */
void launch(Rank *self, const char *kernel, unsigned blocks, unsigned threads);

/* Destroys the CUDA context, after which no kernel runs. Every rank calls it. */
void reset_gpu(Rank *self);
