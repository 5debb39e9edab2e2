/* Stress scenarios on one connection: limits, sizes, order and back-pressure. */
#include "suite.h"

static void oversized_group_is_refused(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 9 * KIB, HOST_POINTER);
    void *data[9], *memories[9], *request = (void *)1;
    size_t sizes[9];
    int tags[9];
    for (int i = 0; i < 9; i++)
        data[i] = buffer.bytes + i * KIB, sizes[i] = KIB, tags[i] = i, memories[i] = buffer.memory;
    if (rank == link.to) {
        REFUSED(net->irecv(link.end, 9, data, sizes, tags, memories, NULL, &request),
                INTERNAL_ERROR, "1 to 8 buffers");
        CHECK(!request);
    }
    transfer(&link, buffer, 9 * KIB, 0);
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

static void long_send_is_clamped(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 64 * KIB, HOST_POINTER);
    Transfer it = prepare(&link, buffer, 64 * KIB, 0);
    int size = -1;
    OK(wait_for(rank == link.from ? send_when_posted(link.end, buffer, 64 * KIB, 0)
                                  : post(link.end, part(buffer, 0, 4 * KIB), 0),
                &size));
    CHECK(size == 4 * KIB);
    if (rank == link.to) check_received(buffer, 4 * KIB, it.seed);
    transfer(&link, buffer, 64 * KIB, 0);
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

static void closing_null(void)
{
    OK(net->closeSend(NULL));
    OK(net->closeRecv(NULL));
    OK(net->closeListen(NULL));
}

/* Long and short messages alternate, so that a short one could overtake. */
static void order_with_one_tag(void)
{
    enum { COUNT = 50, ROOM = 96 << 10 };
    Link link = open_link();
    Buffer buffer = new_buffer(&link, COUNT * ROOM, HOST_POINTER);
    Transfer transfers[COUNT];
    for (int i = 0; i < COUNT; i++)
        transfers[i] = prepare(&link, part(buffer, i * ROOM, ROOM), i % 2 ? 8 + i : ROOM - i, 0);
    complete(transfers, COUNT);
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

static void sizes_on_one_connection(void)
{
    const size_t sizes[25] = {1,    2,    64,   127,      128,       129, 255,      256,     257,
                              1023, 1024, 1025, 4095,     4096,      4097, 8191,    8192,    8193,
                              32 * KIB, 64 * KIB + 1, 256 * KIB, MIB, 4 * MIB + 3,
                              scaled(16) * MIB, scaled(64) * MIB};
    transfer_sizes(sizes, LENGTH(sizes), 1);
}

/* The sender must be turned away before each receive, as the receiver posts only after it has been. */
static void slow_receiver(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 16 * KIB, HOST_POINTER);
    for (int i = 0; i < 50; i++) {
        Transfer it = prepare(&link, buffer, 16 * KIB, i);
        if (rank == link.from) CHECK(!try_start(&it));
        barrier();
        if (rank == link.to) nap(0.002);
        complete(&it, 1);
        barrier();
    }
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

/* Posts every receive, then starts every send before it tests any. */
static void fill_and_drain(int cycles, size_t size)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, MAX_RECEIVES * size, HOST_POINTER);
    Transfer transfers[MAX_RECEIVES];
    for (int cycle = 0; cycle < cycles; cycle++) {
        for (int i = 0; i < MAX_RECEIVES; i++) {
            transfers[i] = prepare(&link, part(buffer, i * size, size), size, i);
            if (rank == link.to) CHECK(try_start(&transfers[i]));
        }
        if (rank == link.to) CHECK(!post(link.end, buffer, 0));
        barrier();
        for (int i = 0; i < MAX_RECEIVES && rank == link.from; i++)
            transfers[i].request = send_when_posted(link.end, transfers[i].buffer, size, i);
        complete(transfers, MAX_RECEIVES);
    }
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

static void all_slots(void) { fill_and_drain(2, 64 * KIB); }

static void slot_cycles(void) { fill_and_drain(scaled(100), 4 * KIB); }

static void null_attributes(void) { OK(net->setNetAttr(context, NULL)); }

const Scenario message_scenarios[] = {
    {"01-oversized-group", 2, .run = oversized_group_is_refused},
    {"03-clamped-send", 2, .run = long_send_is_clamped},
    {"04-close-null", 2, .run = closing_null},
    {"05-order", 2, .run = order_with_one_tag},
    {"08-sizes", 2, .run = sizes_on_one_connection},
    {"09-slow-receiver", 2, .run = slow_receiver},
    {"10-all-slots", 2, .run = all_slots},
    {"26-slot-cycles", 2, .run = slot_cycles},
    {"27-null-attributes", 2, .run = null_attributes},
    {0},
};
