/* Stress scenarios that make and end registrations and connections, and look for leaks. */
#include "suite.h"

static void registered_twice(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 64 * KIB, HOST_POINTER);
    void *again;
    OK(net->regMr(link.end, buffer.bytes, buffer.size, HOST_POINTER, &again));
    CHECK(counter("registrations") == 1);
    OK(net->deregMr(link.end, again));
    CHECK(counter("registrations") == 1);
    transfer(&link, buffer, buffer.size, 0);
    free_buffer(&link, buffer);
    CHECK(counter("registrations") == 0);
    REFUSED(net->deregMr(link.end, again), INVALID_ARGUMENT, "released");
    close_links(&link, 1);
}

static void many_registrations(void)
{
    enum { COUNT = 512, SIZE = 4096 };
    Link link = open_link();
    Buffer whole = new_buffer(&link, COUNT * SIZE, HOST_POINTER), parts[COUNT];
    for (int shuffled = 0; shuffled < 2; shuffled++) {
        for (int i = 0; i < COUNT; i++) {
            parts[i] = part(whole, i * SIZE, SIZE);
            OK(net->regMr(link.end, parts[i].bytes, SIZE, HOST_POINTER, &parts[i].memory));
        }
        CHECK(counter("registrations") == 1 + COUNT);
        srand(7);
        for (int left = COUNT; left > 0; left--) {
            int chosen = shuffled ? rand() % left : left - 1;
            if (left % 32 == 0) transfer(&link, parts[chosen], SIZE, 0);
            OK(net->deregMr(link.end, parts[chosen].memory));
            parts[chosen] = parts[left - 1];
        }
        CHECK(counter("registrations") == 1);
    }
    transfer(&link, whole, whole.size, 0);
    free_buffer(&link, whole);
    close_links(&link, 1);
}

/* Opens `count` links, uses each and closes them. A new RDMA connection sends its first short
 * messages over TCP, so these are long ones. The workers' own connection must end with them. */
static void batch(int count)
{
    Link links[count];
    for (int i = 0; i < count; i++)
        links[i] = (Link){.from = 0, .to = 1};
    open_links(links, count);
    exchange(links, count, 1, 64 * KIB, 1);
    close_links(links, count);
    while (!everywhere(counter("peers") == 0)) {}
}

static void churn(int batches, int links, int censuses)
{
    batch(links);
    Census before = take_census();
    for (int census = 0; census < censuses; census++) {
        for (int i = 0; i < scaled(batches / censuses); i++)
            batch(links);
        check_no_leaks(&before);
    }
    uint64_t made = 1 + censuses * scaled(batches / censuses);
    CHECK(counter("peers_opened") == made);
    if (has_verbs() && rank == 1) CHECK(counter("rc_verbs/reads") >= made * links);
}

static void connection_cycles(void) { churn(1000, 1, 2); }

static void connection_batches(void) { churn(100, 10, 4); }

static void endurance(void)
{
    const size_t sizes[] = {1, 100, 4 * KIB, 1000, 8 * KIB + 1, 16, 64 * KIB};
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 64 * KIB, HOST_POINTER);
    transfer(&link, buffer, buffer.size, 0);
    Census before = take_census();
    for (int quarter = 0; quarter < 4; quarter++) {
        for (int i = 0; i < scaled(2500); i++) {
            size_t size = sizes[i % LENGTH(sizes)];
            transfer(&link, part(buffer, 0, size), size, i % 1000);
        }
        check_no_leaks(&before);
    }
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

/* The driver gives a freed address out again, so a stale mapping would show. */
static void gpu_cycles(int cycles)
{
    const size_t sizes[] = {512 * KIB, MIB, 2 * MIB, 4 * MIB};
    Link link = open_link();
    for (int cycle = 0; cycle < cycles; cycle++)
        for (int i = 0; i < LENGTH(sizes); i++) {
            Buffer buffer = (cycle + rank) % 3 > 0 && sizes[i] >= 2 * MIB
                                ? new_mapped_buffer(&link, sizes[i])
                                : new_buffer(&link, sizes[i], CUDA_POINTER);
            transfer(&link, buffer, sizes[i], cycle);
            free_buffer(&link, buffer);
        }
    close_links(&link, 1);
    while (!everywhere(counter("peers") == 0)) {}
}

static void gpu_buffers(void)
{
    gpu_cycles(3);
    Census before = take_census();
    gpu_cycles(5);
    check_no_leaks(&before);
    uint64_t on_gpu = counter("messages/cuda_ipc/*"), staged = counter("messages/*/staged");
    if (rank == 0) CHECK((strstr(getenv("UCX_TLS"), "cuda_ipc") ? on_gpu : staged) == 8 * 4);
}

const Scenario resource_scenarios[] = {
    {"02-registered-twice", 2, .run = registered_twice},
    {"11-many-registrations", 2, .run = many_registrations},
    {"13-connection-cycles", 2, .run = connection_cycles},
    {"14-connection-batches", 2, .run = connection_batches},
    {"24-endurance", 2, .run = endurance, .settings = STEADY},
    {"25-gpu-buffers", 2, gpu_buffers, .needs = GPU},
    {0},
};
