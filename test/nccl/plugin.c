/* Loading the plugin as NCCL does, and hearing its log and its counters. */
#include "suite.h"
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdarg.h>

const Plugin *net;
void *context;
char warning[512];
_Atomic int logged[8];

static void *library;
static Counters counters;

static void logger(int level, unsigned long subsystems, const char *file, int line,
                   const char *format, ...)
{
    char text[sizeof warning];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    CHECK(level > 0 && level < LENGTH(logged) && subsystems && file && line >= 0);
    if (level == LOG_WARN) strcpy(warning, text);
    if (getenv("NCCL_DEBUG")) fprintf(stderr, "rank %d: %s\n", rank, text);
    logged[level]++;
}

void load_plugin(const char *name)
{
    library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library) FAIL("%s", dlerror());
    CHECK(net = dlsym(library, "ncclNetPlugin_v11"));
    CHECK(counters = dlsym(library, "ucr_nccl_counters"));
}

void unload_plugin(void) { CHECK(dlclose(library) == 0); }

void *start_plugin(void)
{
    void *started = NULL;
    OK(net->init(&started, 1, &(int){-1}, logger, NULL));
    return started;
}

typedef struct {
    const char *pattern;
    uint64_t sum;
    int used;
} Tally;

static void add(void *argument, const char *name, uint64_t value)
{
    Tally *tally = argument;
    if (fnmatch(tally->pattern, name, 0) != 0) return;
    tally->sum += value;
    tally->used += value > 0;
}

static Tally tally(const char *pattern)
{
    Tally tally = {.pattern = pattern};
    if (context) OK(counters(context, add, &tally));
    return tally;
}

uint64_t counter(const char *pattern) { return tally(pattern).sum; }

int counters_used(const char *pattern) { return tally(pattern).used; }

bool has_verbs(void) { return counter("rc_verbs/work_requests") > 0; }
