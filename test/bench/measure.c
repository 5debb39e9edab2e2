/* The clock. Rank 0 decides every count, and its figure is the one reported. */
#include "bench.h"

#include <string.h>
#include <time.h>

enum { BATCHES = 5 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double time_steps(void (*step)(void), long count)
{
    double start = now();
    for (long i = 0; i < count; i++)
        step();
    return (now() - start) / count;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double measure(void (*step)(void), double budget)
{
    /* Finding a count that fills a batch is also the warm-up. */
    double batch = budget / BATCHES, each;
    long count = 1;
    for (;; count *= 2) {
        each = time_steps(step, count);
        if (link_share(each * count > batch / 2))
            break;
    }

    /* The median batch discards one that was preempted. */
    double times[BATCHES];
    count = link_share(1 + (long)(batch / each));
    for (int i = 0; i < BATCHES; i++)
        times[i] = time_steps(step, count);
    qsort(times, BATCHES, sizeof *times, ascending);
    return times[BATCHES / 2];
}

void print_libraries(void)
{
    char line[4352];
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps, "cannot read /proc/self/maps");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, " r-xp ") && strstr(line, "/libucp.so"))
            printf("library %s", strchr(line, '/'));
    fclose(maps);
}
