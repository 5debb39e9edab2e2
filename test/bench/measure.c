/* The clock. Rank 0 decides every count, and its figure is the one reported. */
#include "bench.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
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

/* One trip of a cache line, as the best of a few runs, so that an interrupt does not count. */
static double time_line(void)
{
    enum { RUNS = 4, TRIPS = 400 };
    static atomic_ulong *line;
    static unsigned long turn;
    const char *file = getenv("UCR_TEST_LINE");
    if (!file || rank > 1)
        return 0;
    if (!line)
        line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, open(file, O_RDWR), 0);
    REQUIRE(line != MAP_FAILED, "cannot map %s", file);
    double best = 1;
    for (int run = 0; run < RUNS; run++) {
        double start = now();
        for (int trip = 0; trip < TRIPS; trip++) {
            if (++turn % 2 == (unsigned)rank)
                atomic_store_explicit(line, turn, memory_order_release);
            while (atomic_load_explicit(line, memory_order_acquire) < turn)
                continue;
        }
        double each = (now() - start) / TRIPS;
        best = each < best ? each : best;
    }
    return best;
}

struct sample measure(void (*step)(void), double budget)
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
    double times[BATCHES], lines[BATCHES + 1];
    count = link_share(1 + (long)(batch / each));
    lines[BATCHES] = time_line();
    for (int i = 0; i < BATCHES; i++) {
        times[i] = time_steps(step, count);
        /* A rank that waits for the line makes no progress, which the other may still need. */
        link_share(0);
        lines[i] = time_line();
    }
    qsort(times, BATCHES, sizeof *times, ascending);
    qsort(lines, BATCHES + 1, sizeof *lines, ascending);
    return (struct sample){times[BATCHES / 2], lines[0], lines[BATCHES]};
}

void print_sample(const char *name, struct sample sample, int messages)
{
    printf("time %s %.6e %.3e %.3e\n", name, sample.seconds / messages, sample.least_line,
           sample.most_line);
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
