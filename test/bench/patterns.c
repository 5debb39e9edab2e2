/* Two-rank traffic patterns.
 *
 *   PROGRAM host|gpu SECONDS PATTERN:BYTES...
 *
 * prints "time PATTERN:BYTES SECONDS_PER_MESSAGE LEAST_LINE MOST_LINE" for each case. Every
 * message in flight has a buffer of its own at each end. While the clock runs, each host message carries a fresh number in
 * its first and last word, which the receiver checks. Every byte is checked in one step before the
 * clock starts and in one after it stops. */
#include "bench.h"

#include <string.h>

enum { DATA = 1, READY = MOST_POSTED + 1, WINDOW = 64, WINDOW_BYTES = 16 << 20 };

static size_t size;
static int slots;
static char *outgoing[MOST_POSTED], *incoming[MOST_POSTED];
static uint64_t steps;
static bool every_byte;

static inline uint64_t seed(int slot) { return steps * (MOST_POSTED + 1) + slot; }

static inline void *written(int slot)
{
    uint64_t mark = seed(slot);
    if (every_byte) {
        buffer_fill(outgoing[slot], size, mark);
    } else if (size >= 8 && !on_device) {
        memcpy(outgoing[slot], &mark, 8);
        if (size >= 16)
            memcpy(outgoing[slot] + size - 8, &mark, 8);
    }
    return outgoing[slot];
}

static inline void check(int slot)
{
    uint64_t mark = seed(slot);
    if (every_byte)
        buffer_check(incoming[slot], size, mark);
    else if (size >= 8 && !on_device)
        REQUIRE(!memcmp(incoming[slot], &mark, 8) &&
                    (size < 16 || !memcmp(incoming[slot] + size - 8, &mark, 8)),
                "rank %d received a stale or wrong message of %zu bytes", rank, size);
}

static void acknowledge(void)
{
    char byte = 0;
    if (rank == 0)
        link_receive(&byte, 1, READY);
    else
        link_send(&byte, 1, READY);
}

static inline void take_turns(bool with_kernel)
{
    steps++;
    if (rank == 0)
        link_send(written(0), size, DATA);
    link_receive(incoming[0], size, DATA);
    check(0);
    if (with_kernel)
        buffer_run_kernel();
    if (rank == 1)
        link_send(written(0), size, DATA);
}

static void pingpong(void) { take_turns(false); }

static void kernels(void) { take_turns(true); }

/* A window of messages one way, then an acknowledgement. */
static void stream(void)
{
    steps++;
    for (int slot = 0; slot < slots; slot++)
        if (rank == 0)
            link_post_send(written(slot), size, DATA);
        else
            link_post_receive(incoming[slot], size, DATA);
    link_wait_all();
    for (int slot = 0; rank == 1 && slot < slots; slot++)
        check(slot);
    acknowledge();
}

/* The sender writes and the receiver reads every byte, so no gain can come from a warm cache. */
static void touch(void)
{
    every_byte = true;
    stream();
}

/* A halo exchange: both ranks send at once, so neither core is idle. */
static void halo(void)
{
    steps++;
    link_post_receive(incoming[0], size, DATA);
    link_post_send(written(0), size, DATA);
    link_wait_all();
    check(0);
}

/* Receives with distinct tags are all posted, then matched last first. Posting is timed too. */
static void reverse(void)
{
    steps++;
    for (int slot = 0; rank == 1 && slot < slots; slot++)
        link_post_receive(incoming[slot], size, slot);
    acknowledge();
    for (int slot = slots - 1; rank == 0 && slot >= 0; slot--)
        link_send(written(slot), size, slot);
    link_wait_all();
    for (int slot = 0; rank == 1 && slot < slots; slot++)
        check(slot);
    acknowledge();
}

/* A floor: rank 0 copies within its own memory. */
static void copy(void)
{
    steps++;
    for (int slot = 0; rank == 0 && slot < slots; slot++) {
        buffer_copy(incoming[slot], written(slot), size);
        check(slot);
    }
}

static int window(void)
{
    size_t fit = size ? WINDOW_BYTES / size : WINDOW;
    return fit < 2 ? 2 : fit > WINDOW ? WINDOW : (int)fit;
}

static void run_case(const char *text, double budget)
{
    char name[16];
    REQUIRE(sscanf(text, "%15[a-z]:%zu", name, &size) == 2, "'%s' is not PATTERN:BYTES", text);
    const struct {
        const char *name;
        void (*step)(void);
        int slots, messages;
        bool both_ways;
    } patterns[] = {
        {"pingpong", pingpong, 1, 2, true},
        {"kernels", kernels, 1, 2, true},
        {"halo", halo, 1, 1, true},
        {"stream", stream, window(), window(), false},
        {"touch", touch, window(), window(), false},
        {"copy", copy, window(), window(), true},
        {"reverse", reverse, MOST_POSTED, MOST_POSTED, false},
        {0},
    }, *pattern = patterns;
    while (pattern->name && strcmp(pattern->name, name))
        pattern++;
    REQUIRE(pattern->name, "unknown pattern '%s'", name);

    slots = pattern->slots;
    bool sends = pattern->both_ways || rank == 0, receives = pattern->both_ways || rank == 1;
    for (int slot = 0; slot < slots; slot++) {
        outgoing[slot] = sends ? buffer_new(size) : NULL;
        incoming[slot] = receives ? buffer_new(size) : NULL;
    }

    every_byte = true;
    pattern->step();
    every_byte = false;
    struct sample sample = measure(pattern->step, budget);
    every_byte = true;
    pattern->step();

    link_share(0);
    for (int slot = 0; slot < slots; slot++) {
        if (sends)
            buffer_free(outgoing[slot]);
        if (receives)
            buffer_free(incoming[slot]);
    }
    if (rank == 0)
        print_sample(text, sample, pattern->messages);
}

int main(int argc, char **argv)
{
    REQUIRE(argc > 3, "usage: %s host|gpu SECONDS PATTERN:BYTES...", argv[0]);
    link_start();
    if (!strcmp(argv[1], "gpu"))
        buffer_use_device();
    link_open();
    if (rank == 0)
        print_libraries();
    for (int i = 3; i < argc; i++)
        run_case(argv[i], atof(argv[2]));
    link_close();
    return 0;
}
