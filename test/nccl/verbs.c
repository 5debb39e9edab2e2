/* Stress scenarios that turn on a feature of the verbs transport. Its counters must show that the
 * feature was used, and where it was not. */
#include "suite.h"

/* Every message is an RDMA write by its sender, on one port. */
#define WRITES "UCX_RNDV_THRESH=1 UCR_PROTOCOLS=^pipelined UCR_IB_RENDEZVOUS_WRITES=y UCX_MAX_RNDV_RAILS=1 "
#define BY_PAIR "rc_verbs/bytes/*"

static const size_t EDGES[] = {127,  128,  129,  255,  256,   257,   1023, 1024,
                               1025, 4095, 4096, 4097, 65535, 65536, 65537};

/* How much the sender's counters that match `pattern` rise with `times` messages of `size` bytes. */
static uint64_t rise(Link *link, const char *pattern, size_t size, int times)
{
    uint64_t before = counter(pattern);
    exchange(link, 1, 1, size, times);
    return counter(pattern) - before;
}

static void adaptive_routing(void)
{
    Link link = open_link();
    for (size_t size = 8190; size <= 8194; size++) {
        uint64_t joined = counter("rc_verbs/joined_immediates");
        uint64_t separate = rise(&link, "rc_verbs/separate_immediates", size, 10);
        joined = counter("rc_verbs/joined_immediates") - joined;
        if (rank == link.from) CHECK(separate == (size > 8192 ? 10 : 0) && joined == 10 - separate);
    }
    close_links(&link, 1);
}

/* Control packets are short too, so it is the buffered sends that tell. */
static void inline_sends(void)
{
    const size_t sizes[] = {1, 64, 128, 4096, MIB};
    Link link = open_link();
    /* Messages go over TCP until the RDMA path is proven. */
    while (!everywhere(rise(&link, "rc_verbs/socket_sends", 1, 1) == 0)) {}
    for (int i = 0; i < LENGTH(sizes); i++) {
        uint64_t inlined = counter("rc_verbs/inline_sends"), bytes = counter("bytes/rc_verbs/*");
        uint64_t buffered = rise(&link, "rc_verbs/buffered_sends", sizes[i], 10);
        if (rank != link.from) continue;
        CHECK(counter("bytes/rc_verbs/*") - bytes == 10 * sizes[i]);
        if (sizes[i] <= 128) CHECK(buffered == 0 && counter("rc_verbs/inline_sends") >= inlined + 10);
        if (sizes[i] == 4096) CHECK(buffered >= 10);
    }
    close_links(&link, 1);
}

/* A message is cut at multiples of 128 bytes, into as many as eight writes. */
static void split_over_queue_pairs(void)
{
    Link link = open_link();
    for (int i = 0; i < LENGTH(EDGES); i++) {
        uint64_t writes = rise(&link, "rc_verbs/joined_immediates", EDGES[i], 2);
        size_t parts = (EDGES[i] + 127) / 128;
        if (rank == link.from) CHECK(writes == 2 * (parts < 8 ? parts : 8));
    }
    if (rank == link.from) CHECK(counters_used(BY_PAIR) == 8);
    close_links(&link, 1);
}

static void queue_pairs_in_turn(void)
{
    Link link = open_link();
    uint64_t total = 0;
    for (int i = 0; i < LENGTH(EDGES); i++) {
        uint64_t writes = rise(&link, "rc_verbs/joined_immediates", EDGES[i], 4);
        if (rank == link.from) CHECK(writes == 4);
        total += EDGES[i];
    }
    barrier();
    if (rank == link.from)
        CHECK(counter(BY_PAIR "/0") == total && counter(BY_PAIR "/1") == total &&
              counter(BY_PAIR "/2") == total && counter(BY_PAIR "/3") == total);
    close_links(&link, 1);
}

static void split_fan_in(void)
{
    Link links[] = {{.from = 1}, {.from = 2}, {.from = 3}};
    open_links(links, 3);
    exchange(links, 3, 1, 16 * KIB, scaled(100));
    barrier();
    if (rank > 0) CHECK(counters_used(BY_PAIR) == 4 && counter(BY_PAIR "/3") == scaled(100) * 4 * KIB);
    close_links(links, 3);
}

/* With no adaptive threshold, each part of a message is one write with an immediate. */
#define PAIRS(count) WRITES "UCR_IB_ADAPTIVE_THRESHOLD=inf UCR_IB_QUEUE_PAIRS=" #count

const Scenario verbs_scenarios[] = {
    {"06-adaptive-routing", 2, adaptive_routing, VERBS, WRITES "UCR_IB_ADAPTIVE_THRESHOLD=8192"},
    {"07-inline-sends", 2, inline_sends, VERBS, "UCR_IB_INLINE=220 UCR_IB_BUSY=0"},
    {"15-split-queue-pairs", 2, split_over_queue_pairs, VERBS, PAIRS(8) " UCR_IB_SPLIT=y"},
    {"16-queue-pairs-in-turn", 2, queue_pairs_in_turn, VERBS, PAIRS(4)},
    {"20-split-fan-in", 4, split_fan_in, VERBS, PAIRS(4) " UCR_IB_SPLIT=y"},
    {0},
};
