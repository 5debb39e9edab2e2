#define _GNU_SOURCE
#include "cases.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static Case *cases;
static int case_count;

static char step[256];
static int step_seconds;
static const char *skip_reason;
static atomic_int failures;
static struct sigaction earlier_actions[NSIG];

bool is_full(void) { return getenv("UCR_TEST_FULL"); }

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void add_case(Case it)
{
    CHECK((cases = realloc(cases, (case_count + 1) * sizeof *cases)));
    cases[case_count++] = it;
}

static const Case *find_case(const char *name)
{
    for (const Case *it = cases; it < cases + case_count; it++)
        if (strcmp(it->name, name) == 0)
            return it;
    FAIL("there is no case called %s; see --list", name);
}

const Case **choose_cases(char **arguments)
{
    if (*arguments && strcmp(*arguments, "--list") == 0) {
        for (const Case *it = cases; it < cases + case_count; it++)
            printf("%s%s%s\n", it->name, it->note ? " " : "", it->note ?: "");
        exit(0);
    }
    int named = 0;
    while (arguments[named])
        named++;
    int count = named ?: case_count;
    const Case **chosen = calloc(count + 1, sizeof *chosen);
    CHECK(chosen && count > 0);
    for (int i = 0; i < count; i++)
        chosen[i] = named ? find_case(arguments[i]) : &cases[i];
    return chosen;
}

void skip(const char *reason) { skip_reason = reason; }

bool verify(bool condition, const char *format, ...)
{
    if (condition)
        return true;
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_failure("%s: %s", step, text);
    failures++;
    return false;
}

int failure_count(void) { return failures; }

/* The signal then goes to whoever had it before, such as an MPI that prints the stack. */
static void name_fatal_step(int number)
{
    print_failure("%s: %s", step,
                  number == SIGALRM ? "over its time limit" : number == SIGTERM ? "stopped" : "crashed");
    sigaction(number, &earlier_actions[number], NULL);
    raise(number);
}

void begin_step(const char *name, int seconds)
{
    const int fatal[] = {SIGALRM, SIGTERM, SIGSEGV, SIGBUS, SIGABRT};
    const struct sigaction action = {.sa_handler = name_fatal_step};
    for (int i = 0; step_seconds == 0 && i < LENGTH(fatal); i++)
        sigaction(fatal[i], &action, &earlier_actions[fatal[i]]);
    snprintf(step, sizeof step, "%s", name);
    alarm(step_seconds = seconds);
}

pid_t start_child(void)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        /* No alarm ends a child that a failed case has left stopped. */
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
        alarm(step_seconds);
    }
    return child;
}

bool has_succeeded(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status))
        print_failure("process %d: %s", child, strsignal(WTERMSIG(status)));
    return status == 0;
}

static char *read_log(int file)
{
    static char text[1 << 16];
    ssize_t length = pread(file, text, sizeof text - 1, 0);
    CHECK(length >= 0);
    text[length] = 0;
    return text;
}

char *own_log(void) { return read_log(STDERR_FILENO); }

static bool passes_here(const Case *it, Suite suite)
{
    int earlier = failures;
    double start = now();
    skip_reason = NULL;
    begin_step(it->name, suite.seconds);
    suite.play ? suite.play(it) : it->run();
    if (failures > earlier)
        return false;
    if (!suite.is_quiet && skip_reason)
        printf("skip %s 0 %s\n", it->name, skip_reason);
    else if (!suite.is_quiet)
        printf("ok %s %.1f\n", it->name, now() - start);
    return true;
}

static bool passes_in_a_child(const Case *it, Suite suite)
{
    int log = memfd_create("log", 0);
    CHECK(log >= 0);
    pid_t child = start_child();
    if (child == 0) {
        CHECK(dup2(log, STDERR_FILENO) == STDERR_FILENO);
        _exit(!passes_here(it, suite));
    }
    bool passed = has_succeeded(child);
    if (!passed)
        fputs(read_log(log), stdout);
    close(log);
    return passed;
}

int run_cases(const Case **chosen, Suite suite)
{
    int status = 0;
    /* A failure ends its process without a flush, and a child would repeat what is buffered. */
    fflush(stdout);
    setlinebuf(stdout);
    for (; *chosen; chosen++) {
        double start = now();
        if ((suite.forks ? passes_in_a_child : passes_here)(*chosen, suite))
            continue;
        printf("FAIL %s %.1f\n", (*chosen)->name, now() - start);
        status = 1;
    }
    begin_step("after the last case", suite.seconds);
    return status;
}
