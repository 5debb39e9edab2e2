/* Named cases, and how a program lists, chooses and runs them.
 *
 *   PROGRAM --list       a line for each case
 *   PROGRAM [CASE...]    those cases in that order, or all
 *
 * A case that returns gets a line: "ok NAME SECONDS", "skip NAME 0 REASON" or "FAIL NAME SECONDS". One that
 * ends its process gets the last only if that process was its own. */
#pragma once
#include "check.h"

#include <sys/types.h>

typedef struct {
    const char *name;
    void (*run)(void);
    /* What --list prints after the name, and what the suite's `play` needs to know. Either may be null. */
    const char *note;
    const void *details;
} Case;

typedef struct {
    /* The time limit of each case. */
    int seconds;
    /* Sets a case up, runs it and clears up. Without it, the case is only run. */
    void (*play)(const Case *);
    /* Each case has a process of its own, whose stderr is a file that is shown if it fails. */
    bool forks;
    /* Another rank tells of the cases that pass. */
    bool is_quiet;
} Suite;

#define CASE(function) \
    static void function(void); \
    __attribute__((constructor)) static void add_##function(void) \
    { \
        add_case((Case){.name = #function, .run = function}); \
    } \
    static void function(void)

void add_case(Case it);
/* Reads the arguments, which end with a null, and so does the result. It exits after --list or an unknown name. */
const Case **choose_cases(char **arguments);
/* Returns the exit status. What follows it has the time limit of a case. */
int run_cases(const Case **chosen, Suite suite);

/* Has the current case reported as skipped once it returns. */
void skip(const char *reason);
/* A check that fails its case, and lets it go on. It returns the condition. */
__attribute__((format(printf, 2, 3))) bool verify(bool condition, const char *format, ...);
/* How often `verify` has failed in this process. */
int failure_count(void);

/* Gives what follows a time limit of its own, and a name under which a hang, a crash or `verify` is reported. */
void begin_step(const char *name, int seconds);

/* Forks. The child has the current step's time limit, and does not outlive its parent. */
pid_t start_child(void);
/* Waits for a child, and says whether it exited with 0. */
bool has_succeeded(pid_t child);
/* All that a case with a process of its own has written to stderr. The next call overwrites it. */
char *own_log(void);

/* Whether UCR_TEST_FULL asks for the whole counts. */
bool is_full(void);
/* Seconds on the monotonic clock. */
double now(void);
