/* A mock of the two calls of AMD's HSA runtime that tell what a pointer is. */
#include "allocations.h"

enum { NOT_INITIALIZED = 0x100b, INVALID_ARGUMENT = 0x1001, INVALID_AGENT = 0x1004 };
enum { UNKNOWN, HSA, LOCKED, GRAPHICS, IPC };
enum { NOBODY, CPU, GPU, APU };

struct pointer_info {
    uint32_t size, type;
    void *agent_base, *host_base;
    size_t length;
    void *user_data;
    uint64_t owner;
    uint32_t global_flags;
};

/* "device", "device in a large BAR", "imported" from a hidden GPU, "pinned", "locked" or "APU". */
void *mock_allocate(const char *sort, size_t length)
{
    int is_closed = strcmp(sort, "device") == 0 || strcmp(sort, "imported") == 0;
    return allocate(sort, length, is_closed ? PROT_NONE : PROT_READ | PROT_WRITE);
}

int hsa_amd_pointer_info(const void *address, struct pointer_info *info, void *allocator,
                         uint32_t *agent_count, void *agents)
{
    const struct allocation *it = find(address);
    struct pointer_info all = {.size = info->size < sizeof all ? info->size : sizeof all};
    if (count == 0)
        return NOT_INITIALIZED;
    if (!address || info->size == 0)
        return INVALID_ARGUMENT;
    if (it) {
        all.type = is(it, "locked") ? LOCKED : is(it, "imported") ? IPC : HSA;
        all.owner = is(it, "pinned") ? CPU : is(it, "APU") ? APU : is(it, "imported") ? NOBODY : GPU;
        all.agent_base = it->start;
        all.length = it->length;
    }
    memcpy(info, &all, all.size);
    return 0;
}

int hsa_agent_get_info(uint64_t agent, int attribute, void *value)
{
    const uint8_t memory_properties[8] = {(agent == APU) << 1};
    if (agent < CPU || agent > APU)
        return INVALID_AGENT;
    if (attribute == 17)
        *(uint32_t *)value = agent != CPU;
    else if (attribute == 0xa114)
        memcpy(value, memory_properties, sizeof memory_properties);
    else
        return INVALID_ARGUMENT;
    return 0;
}
