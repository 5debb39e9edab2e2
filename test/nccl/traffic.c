/* Stress scenarios with several connections at once. */
#include "suite.h"

/* Rounds of one message on each link, which are short and long in turn. */
static void rounds(Link *links, int count, int times)
{
    exchange(links, count, 1, 4 * KIB, times / 2);
    exchange(links, count, 1, 64 * KIB, times - times / 2);
}

static void run_rounds(Link *links, int count, int times)
{
    open_links(links, count);
    rounds(links, count, 2 * scaled(times / 2));
    close_links(links, count);
}

/* Each is served in the reverse of the order in which it is posted, and all use the same tags. */
static void independent_connections(void)
{
    enum { COUNT = 4, SIZE = 32 << 10 };
    Link links[COUNT] = {{.to = 1}, {.to = 1}, {.to = 1}, {.to = 1}};
    Transfer transfers[COUNT];
    open_links(links, COUNT);
    Buffer buffer = new_buffer(links, COUNT * SIZE, HOST_POINTER);
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < COUNT; i++) {
            int tag = round % 2 ? 0 : 100 * i + round;
            transfers[i] = prepare(&links[i], part(buffer, i * SIZE, SIZE), SIZE >> 2 * i, tag);
            if (rank == 1) CHECK(try_start(&transfers[i]));
        }
        for (int i = COUNT - 1; i >= 0; i--)
            complete(&transfers[i], 1);
    }
    free_buffer(links, buffer);
    close_links(links, COUNT);
}

static void fan_in(void) { run_rounds((Link[]){{.from = 1}, {.from = 2}, {.from = 3}}, 3, 100); }

static void fan_out(void) { run_rounds((Link[]){{.to = 1}, {.to = 2}, {.to = 3}}, 3, 100); }

static void all_to_all(void)
{
    Link links[12];
    run_rounds(links, all_pairs(links), 50);
}

/* Unlike all_to_all, each round starts everywhere at once, with several messages each way. */
static void both_directions(void)
{
    Link links[12];
    int count = all_pairs(links);
    open_links(links, count);
    for (int round = 0; round < scaled(50); round++) {
        barrier();
        exchange(links, count, 4, round % 2 ? KIB : 48 * KIB, 1);
    }
    close_links(links, count);
}

static void long_fan_in(void)
{
    Link links[] = {{.from = 1}, {.from = 2}, {.from = 3}};
    open_links(links, 3);
    rounds(links, 3, 2);
    Census before = take_census();
    for (int quarter = 0; quarter < 4; quarter++) {
        rounds(links, 3, scaled(250));
        check_no_leaks(&before);
    }
    close_links(links, 3);
}

/* Every slot of both is in use, with more than any ring or socket holds. */
static void opposing_saturation(void)
{
    Link links[2];
    open_links(links, all_pairs(links));
    exchange(links, 2, MAX_RECEIVES, 8 * KIB, scaled(40));
    exchange(links, 2, MAX_RECEIVES, 256 * KIB, scaled(10));
    close_links(links, 2);
}

const Scenario traffic_scenarios[] = {
    {"12-independent-connections", 2, .run = independent_connections},
    {"17-fan-in", 4, .run = fan_in},
    {"18-fan-out", 4, .run = fan_out},
    {"19-all-to-all", 4, .run = all_to_all},
    {"21-both-directions", 4, .run = both_directions},
    {"22-long-fan-in", 4, .run = long_fan_in, .settings = STEADY},
    {"23-opposing-saturation", 2, .run = opposing_saturation},
    {0},
};
