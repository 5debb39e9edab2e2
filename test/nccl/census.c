/* Counting what this process holds, to find leaks. The kernel gives every count but the plugin's
 * connections and registrations. */
#include "suite.h"
#include "../gpu/driver_calls.h"
#include <dirent.h>
#include <unistd.h>

static const char *const NAMES[KINDS] = {"descriptors", "mappings", "threads", "connections",
                                         "registrations", "pd", "cq", "qp", "mr"};

static long entries(const char *path)
{
    long count = 0;
    DIR *folder = opendir(path);
    if (!folder) return 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

/* Those of files and of shared memory. Private pages merge, and malloc keeps some for itself. */
static long mappings(void)
{
    long count = 0;
    char line[4200];
    FILE *maps = fopen("/proc/self/maps", "re");
    for (CHECK(maps); fgets(line, sizeof line, maps);)
        count += strchr(line, '/') || strstr(line, "anon_inode");
    fclose(maps);
    return count;
}

/* The listing names the thread that made an object, which may be one of UCR's. */
static bool is_ours(const char *line)
{
    const char *field = strstr(line, " pid ");
    char thread[64];
    snprintf(thread, sizeof thread, "/proc/self/task/%d", field ? atoi(field + 5) : 0);
    return access(thread, F_OK) == 0;
}

static void count_verbs_objects(Census *census)
{
    /* They end with their device's descriptor, and that is counted. */
    if (!context || entries("/sys/class/infiniband") == 0) return;
    char line[512];
    FILE *listing = popen("printf 'resource show %s\\n' pd cq qp mr | rdma -b -", "re");
    for (CHECK(listing); fgets(line, sizeof line, listing);) {
        /* A line starts with its device or link, and then its object's number, as in "lqpn 17". */
        char number[8] = "";
        sscanf(line, "%*s %*s %7s", number);
        for (int kind = PDS; kind < KINDS; kind++)
            census->of[kind] += strstr(number, NAMES[kind]) && is_ours(line);
    }
    if (pclose(listing) != 0) FAIL("cannot count verbs objects with iproute2's rdma");
}

static Census count(void)
{
    Census census = {0};
    /* The stand-in driver keeps freed memory that a peer still mapped, until it is next asked. */
    size_t available, total;
    if (cuMemGetInfo) cuMemGetInfo(&available, &total);
    census.of[CONNECTIONS] = counter("connections");
    census.of[REGISTRATIONS] = counter("registrations");
    census.of[DESCRIPTORS] = entries("/proc/self/fd");
    census.of[MAPPINGS] = mappings();
    census.of[THREADS] = entries("/proc/self/task");
    count_verbs_objects(&census);
    return census;
}

/* Workers let go of a connection by agreement, a moment after both ends have closed it. */
Census take_census(void)
{
    Census census = {0}, last;
    barrier();
    do {
        last = census;
        for (int look = 0; look < 5; look++)
            counter("connections"), barrier(), nap(0.002);
        census = count();
    } while (!everywhere(memcmp(&census, &last, sizeof census) == 0));
    return census;
}

unsigned leaks_since(Census *before, double patience)
{
    unsigned leaks;
    Census census;
    barrier();
    double deadline = now() + patience;
    do {
        census = count(), leaks = 0;
        for (int kind = 0; kind < KINDS; kind++)
            leaks |= (census.of[kind] > before->of[kind]) << kind;
    } while (!everywhere(!leaks || now() > deadline) && (nap(0.005), true));
    for (int kind = 0; kind < KINDS; kind++)
        if (leaks >> kind & 1)
            fprintf(stderr, "rank %d: %s: %ld, up from %ld\n", rank, NAMES[kind], census.of[kind],
                    before->of[kind]);
        else /* What has gone since must not make room for a leak. */
            before->of[kind] = census.of[kind];
    return leaks;
}

void check_no_leaks(Census *before)
{
    if (leaks_since(before, 10)) FAIL("something has leaked");
}
