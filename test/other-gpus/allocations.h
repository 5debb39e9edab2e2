/* What both mock runtimes keep: each allocation, and the name of its sort. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static struct allocation {
    char *start;
    size_t length;
    const char *sort;
} allocations[64];
/* The first allocation starts the runtime. */
static int count;

static void *allocate(const char *sort, size_t length, int protection)
{
    void *start = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    allocations[count++] = (struct allocation){start, length, strdup(sort)};
    return start;
}

static const struct allocation *find(const void *address)
{
    for (const struct allocation *it = allocations; it < allocations + count; it++)
        if ((uintptr_t)address - (uintptr_t)it->start < it->length)
            return it;
    return NULL;
}

static int is(const struct allocation *allocation, const char *sort)
{
    return allocation && strcmp(allocation->sort, sort) == 0;
}
