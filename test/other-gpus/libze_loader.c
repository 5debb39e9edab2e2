/* A mock of the calls of Intel's Level Zero that tell what a pointer is. Of its two drivers, the second
 * has the GPU. */
#include "allocations.h"

#include <assert.h>
#include <signal.h>

enum { UNINITIALIZED = 0x78000001 };
enum { UNKNOWN, HOST, DEVICE, SHARED };

struct context_description {
    uint32_t structure;
    const void *next;
    uint32_t flags;
};

struct allocation_properties {
    uint32_t structure;
    void *next;
    uint32_t type;
    uint64_t id, page_size;
};

static char drivers[2];
static _Thread_local int open_contexts;

/* The driver brings a whole shared allocation back when the processor touches it. */
static void migrate(int number, siginfo_t *fault, void *context)
{
    const struct allocation *it = find(fault->si_addr);
    if (is(it, "shared"))
        mprotect(it->start, it->length, PROT_READ | PROT_WRITE);
    else
        signal(SIGSEGV, SIG_DFL);
}

/* "device", "pinned", or "shared", which starts on the GPU. */
void *mock_allocate(const char *sort, size_t length)
{
    if (strcmp(sort, "shared") == 0)
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = migrate, .sa_flags = SA_SIGINFO}, NULL);
    return allocate(sort, length, strcmp(sort, "pinned") == 0 ? PROT_READ | PROT_WRITE : PROT_NONE);
}

int zeDriverGet(uint32_t *wanted, void **handles)
{
    if (count == 0)
        return UNINITIALIZED;
    if (*wanted == 0 || *wanted > sizeof drivers)
        *wanted = sizeof drivers;
    for (uint32_t i = 0; handles && i < *wanted; i++)
        handles[i] = &drivers[i];
    return 0;
}

int zeContextCreate(void *driver, const struct context_description *description, void **context)
{
    assert(description->structure == 0xd && !description->next && description->flags == 0);
    assert(open_contexts++ == 0);
    *context = driver;
    return 0;
}

int zeContextDestroy(void *context)
{
    assert(open_contexts-- == 1);
    return 0;
}

int zeMemGetAllocProperties(void *context, const void *address,
                            struct allocation_properties *properties, void **device)
{
    const struct allocation *it = context == &drivers[1] ? find(address) : NULL;
    assert(open_contexts == 1 && properties->structure == 0x17 && !properties->next);
    properties->type = is(it, "device") ? DEVICE : is(it, "shared") ? SHARED : it ? HOST : UNKNOWN;
    properties->id = properties->page_size = 4096;
    return 0;
}
