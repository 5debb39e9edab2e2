/* The C interface of groups, and the kernels of kernels.cu. Every rank runs each case. */
#include <stdio.h>
#include <string.h>

#include "ranks.h"

/* A device communicator and two windows, all in the kernels' arguments. */
typedef struct {
    ucr_communicator_h communicator;
    ucr_window_h window, other;
} Parts;

static ucr_requirements_t lanes(unsigned channels, unsigned barriers) {
    ucr_requirements_t requirements = UCR_REQUIREMENTS_INIT;
    requirements.channels = channels, requirements.barriers = barriers;
    return requirements;
}

static Parts make_in(ucr_group_h group, ucr_requirements_t requirements, size_t size) {
    Parts parts;
    // One window is older than the communicator, and one newer.
    SUCCEEDS(ucr_window_create(group, size, UCR_MEMORY_GPU, &parts.other));
    SUCCEEDS(ucr_device_communicator_create(group, &requirements, &parts.communicator));
    SUCCEEDS(ucr_window_create(group, size, UCR_MEMORY_GPU, &parts.window));
    SUCCEEDS(ucr_communicator_on_device(parts.communicator, &self->arguments.communicator));
    SUCCEEDS(ucr_window_on_device(parts.window, &self->arguments.window));
    SUCCEEDS(ucr_window_on_device(parts.other, &self->arguments.other));
    return parts;
}

static Parts make(ucr_requirements_t requirements, size_t size) {
    return make_in(self->group, requirements, size);
}

static void destroy(Parts parts) {
    ucr_window_destroy(parts.window);
    ucr_communicator_destroy(parts.communicator);
    ucr_window_destroy(parts.other);
}

static void finish(Parts parts) {
    SUCCEEDS(ucr_communicator_check(parts.communicator));
    destroy(parts);
}

CASE(read_peers) {
    Parts parts = make(lanes(0, 4), 4 * 4096);
    for (int peer = 0; peer < self->size; peer++) {
        void *pointer;
        SUCCEEDS(ucr_window_pointer(parts.window, peer, &pointer));
        CHECK(!!pointer == (self->arguments.mapped >> peer & 1));
    }
    // The barriers go on from one kernel to the next.
    for (int kernel = 0; kernel < 2; kernel++) {
        self->arguments.rounds[0] = 50, self->arguments.choice = 50 * kernel;
        launch("read_peers", 4, 256);
    }
    finish(parts);
}

static int gather_through(const void *own, void *all, size_t size, void *group) {
    return ucr_group_all_gather(group, own, size, all);
}

/* Each rank has an order of its own, and the sender leaves at once. */
CASE(teardown) {
    const char *orders[] = {"gwc", "gcw", "wgc", "wcg", "cgw", "cwg"};
    for (int turn = 0; turn < 6; turn++) {
        ucr_group_h group;
        SUCCEEDS(ucr_group_create_from_all_gather(NULL, self->rank, 2, gather_through, self->group,
                                                  &group));
        Parts parts = make_in(group, lanes(1, 0), 4096);
        ucr_window_destroy(parts.other);
        self->arguments.choice = 0;
        launch("last_word", 1, 256);
        for (const char *part = orders[self->rank ? 5 - turn : turn]; *part; part++) {
            if (*part == 'g') ucr_group_destroy(group);
            if (*part == 'w') ucr_window_destroy(parts.window);
            if (*part == 'c') ucr_communicator_destroy(parts.communicator);
        }
    }
}

/* Rank 0 destroys its window while the proxy still has puts from before its kernel's failure. */
CASE(teardown_after_mistake) {
    self->arguments.rounds[0] = 1000;
    for (int turn = 0; turn < 3; turn++) {
        Parts parts = make(lanes(1, 0), 4096);
        launch("last_word_and_mistake", 1, 256);
        if (self->rank == 0) {
            ucr_window_destroy(parts.window), parts.window = NULL;
            FAILS(ucr_communicator_check(parts.communicator), UCR_INVALID_ARGUMENT, "to rank 2");
        }
        SUCCEEDS(ucr_group_barrier(self->group));
        destroy(parts);
    }
}

/* It must be the last case of a run. */
CASE(teardown_after_reset) {
    Parts parts = make(lanes(1, 0), 4096);
    launch("last_word", 1, 256);
    reset_gpu();
    destroy(parts);
}

/* Gives how many blocks, on both ranks, saw stale data. */
static unsigned play_ping_pong(void) {
    Parts parts = make(lanes(2 * SIZES, 0), 2 * SIZES * LARGEST);
    launch("ping_pong", 2 * SIZES, 512);
    unsigned own = 0, both[2];
    for (int block = 0; block < 2 * SIZES; block++) own += self->arguments.results->stale[block];
    SUCCEEDS(ucr_group_all_gather(self->group, &own, sizeof own, both));
    finish(parts);
    return both[0] + both[1];
}

static void set_rounds(int block) {
    unsigned quick = 4 * LARGEST / SIZE_OF_BLOCK(block);
    self->arguments.rounds[block] = is_full() ? 1000 : quick < 101 ? quick : 101;
}

CASE(ping_pong) {
    for (int block = 0; block < 2 * SIZES; block++)
        if (!is_mapped || block != SIZES - 1) set_rounds(block);
    CHECK(play_ping_pong() == 0);
}

/* What ping_pong leaves out, as it is slow: one thread that copies 4 MiB by load and store. */
CASE(ping_pong_alone) {
    set_rounds(SIZES - 1);
    CHECK(play_ping_pong() == 0);
}

CASE(ping_pong_finds_a_broken_order) {
    for (int block = 0; block < 2 * SIZES; block++) self->arguments.rounds[block] = 4;
    self->arguments.choice = 1;
    unsigned stale = play_ping_pong();
    if (self->rank == 0)
        printf("with the signal first, %u of %d blocks saw stale data\n", stale, 4 * SIZES);
    CHECK(stale > 0);
}

CASE(latency) {
    const unsigned rounds = self->arguments.rounds[0] = is_full() ? 2000 : 10;
    printf("%s", self->rank ? "" : "put with signal, microseconds one way:");
    for (int sample = 0; sample < 5; sample++) {
        Parts parts = make(lanes(1, 0), 1 << 16);
        launch("latency", 1, 1);
        if (self->rank == 0) printf(" %.2f", self->arguments.results->nanoseconds / 2e3 / rounds);
        finish(parts);
    }
    printf("%s", self->rank ? "" : "\n");
}

CASE(flood) {
    Parts parts = make(lanes(4, 0), 2 * 4 * 700);
    self->arguments.rounds[0] = 700;
    launch("flood", 4, 512);
    finish(parts);
}

CASE(ragged) {
    Parts parts = make(lanes(1, 0), 16 << 17);
    launch("ragged", 1, 512);
    finish(parts);
}

CASE(endpoints) {
    ucr_requirements_t requirements = lanes(1, 0);
    ucr_endpoint_t found;
    Parts parts = make(requirements, 4096);
    FAILS(ucr_endpoint_multicast(parts.communicator, parts.window, 0, &found), UCR_UNAVAILABLE,
          "off");
    FAILS(ucr_endpoint_unicast(parts.communicator, parts.window, 0, 0, &found), UCR_UNAVAILABLE,
          "off");
    launch("no_endpoints", 1, 1);
    finish(parts);

    requirements.endpoints = UCR_ENDPOINTS_REQUIRED;
    if (!is_mapped) {
        FAILS(ucr_device_communicator_create(self->group, &requirements, &parts.communicator),
              UCR_UNAVAILABLE, "rank 0 cannot map rank 1");
        requirements.endpoints = UCR_ENDPOINTS_FALL_BACK;
    }
    parts = make(requirements, 4096);
    FAILS(ucr_endpoint_unicast(parts.communicator, parts.window, 0, -1, &found),
          UCR_INVALID_ARGUMENT, "rank -1");
    FAILS(ucr_endpoint_unicast(parts.communicator, parts.window, 0, self->size, &found),
          UCR_INVALID_ARGUMENT, "no rank");
    int next = (self->rank + 1) % self->size;
    SUCCEEDS(ucr_endpoint_unicast(parts.communicator, parts.window, 64, next,
                                  &self->arguments.endpoint));
    launch("endpoints", 1, 64);
    finish(parts);
}

/* After each of rank 0's mistakes it learns the cause, and neither its signal nor its barrier
 * reaches rank 1. */
CASE(mistakes) {
    const char *causes[] = {"in vain for a signal from rank 1 on channel 0",
                            "in vain for rank 1 at barrier 1",
                            "a put or a signal to rank 1",
                            "a put or a signal to rank 2",
                            "a signal from rank 1",
                            "does not exist",
                            "a put or a signal to all ranks",
                            "stale",
                            "a put or a signal to rank 0",
                            "a get from rank 0",
                            "overlap"};
    for (unsigned choice = 0; choice < sizeof causes / sizeof *causes; choice++) {
        // A barrier waits only for mapped peers, and a mapping outlives its owner's window.
        if (choice == (is_mapped ? 7 : 1)) continue;
        ucr_requirements_t requirements = lanes(1, 2);
        requirements.endpoints = UCR_ENDPOINTS_FALL_BACK;
        requirements.timeout_ms = choice < 2 || self->rank == 1 ? 20 : 0;
        Parts parts = make(requirements, 4096);
        SUCCEEDS(
            ucr_endpoint_multicast(parts.communicator, parts.other, 0, &self->arguments.endpoint));
        if (self->rank == 1 || choice != 7) ucr_window_destroy(parts.other), parts.other = NULL;
        for (int rank = 0; rank < 2; rank++) {
            SUCCEEDS(ucr_group_barrier(self->group));
            if (rank != self->rank) continue;
            // Rank 1 waits for a signal, or once at the barrier.
            bool at_barrier = is_mapped && choice == 5;
            self->arguments.choice = rank ? at_barrier : choice;
            launch("mistake", 1, 64);
            ucr_result_t expected =
                self->arguments.choice < 2 ? UCR_TIMED_OUT : UCR_INVALID_ARGUMENT;
            FAILS(ucr_communicator_check(parts.communicator), expected,
                  !rank        ? causes[choice]
                  : at_barrier ? "rank 0 at barrier 1"
                               : "from rank 0");
        }
        destroy(parts);
    }
}

CASE(all_reduce) {
    const unsigned counts[] = {1, 1000, 300001}, blocks = 4;
    Parts parts = make(lanes(blocks, 0), (counts[2] + blocks * self->size) * sizeof(float));
    for (int i = 0; i < 3; i++) {
        self->arguments.rounds[0] = 3, self->arguments.choice = counts[i];
        launch("fill_and_sum", blocks, 512);
    }
    finish(parts);
}

/* For a run in which a setting forbids GPU windows. */
CASE(switched_off) {
    ucr_requirements_t requirements = UCR_REQUIREMENTS_INIT;
    Parts parts;
    FAILS(ucr_window_create(self->group, 4096, UCR_MEMORY_GPU, &parts.window), UCR_INVALID_USAGE,
          "=n");
    FAILS(ucr_device_communicator_create(self->group, &requirements, &parts.communicator),
          UCR_INVALID_USAGE, "=n");
    CHECK(!parts.window && !parts.communicator);
}

CASE(bad_arguments) {
    ucr_requirements_t zeroed = {0}, usual = UCR_REQUIREMENTS_INIT, odd = usual;
    Parts parts;
    FAILS(ucr_device_communicator_create(self->group, &zeroed, &parts.communicator),
          UCR_INVALID_USAGE, "size 0");
    FAILS(ucr_device_communicator_create(self->group, self->rank ? NULL : &usual,
                                         &parts.communicator),
          UCR_INVALID_USAGE, "rank 1: ");
    odd.endpoints = 3;
    FAILS(ucr_communicator_create(self->group, &odd, &parts.communicator), UCR_INVALID_ARGUMENT,
          "not a mode");
    FAILS(ucr_window_create(self->group, 64, self->rank ? UCR_MEMORY_GPU : UCR_MEMORY_HOST,
                            &parts.window),
          UCR_INVALID_USAGE, "of cuda memory");
    FAILS(ucr_window_create(self->group, 64, 9, &parts.window), UCR_INVALID_ARGUMENT,
          "host memory or");

    // What one rank lacks fails the call on both, and they stay in step.
    const char *null = "rank 1: an argument is NULL";
    int all[2];
    ucr_group_h group;
    FAILS(ucr_window_create(self->group, 64, UCR_MEMORY_HOST, self->rank ? NULL : &parts.window),
          UCR_INVALID_ARGUMENT, null);
    FAILS(ucr_communicator_create(self->group, &usual, self->rank ? NULL : &parts.communicator),
          UCR_INVALID_ARGUMENT, null);
    FAILS(ucr_device_communicator_create(self->group, &usual,
                                         self->rank ? &parts.communicator : NULL),
          UCR_INVALID_ARGUMENT, "rank 0: an argument is NULL");
    FAILS(ucr_group_all_gather(self->group, self->rank ? NULL : &self->rank, sizeof(int), all),
          UCR_INVALID_ARGUMENT, null);
    FAILS(ucr_group_all_gather(self->group, &self->rank, sizeof(int), self->rank ? NULL : all),
          UCR_INVALID_ARGUMENT, null);
    FAILS(ucr_group_all_gather(self->group, &self->rank, self->rank ? SIZE_MAX : sizeof(int), all),
          UCR_INVALID_ARGUMENT, "rank 1: an all-gather takes at most 4096");
    FAILS(ucr_group_create_from_all_gather(NULL, self->rank, 2, gather_through, self->group,
                                           self->rank ? NULL : &group),
          UCR_INVALID_ARGUMENT, "an argument is NULL");
    SUCCEEDS(ucr_group_all_gather(self->group, &self->rank, sizeof(int), all));
    CHECK(all[0] == 0 && all[1] == 1);
    FAILS(ucr_group_barrier(NULL), UCR_INVALID_ARGUMENT, "NULL");
    ucr_window_destroy(NULL);
}

CASE(on_the_host) {
    ucr_requirements_t requirements = UCR_REQUIREMENTS_INIT;
    requirements.endpoints = UCR_ENDPOINTS_FALL_BACK;
    ucr_communicator_h communicator;
    ucr_window_h window;
    ucr_endpoint_t all, theirs;
    uint64_t *words, peer = 1 - self->rank;
    SUCCEEDS(ucr_communicator_create(self->group, &requirements, &communicator));
    SUCCEEDS(ucr_window_create(self->group, 64, UCR_MEMORY_HOST, &window));
    SUCCEEDS(ucr_window_pointer(window, self->rank, (void **)&words));
    SUCCEEDS(ucr_endpoint_multicast(communicator, window, 40, &all));
    SUCCEEDS(ucr_endpoint_unicast(communicator, window, 24, peer, &theirs));
    ucr_channel_t channel = {communicator, peer, 0};
    const double half = 0.5;

    words[0] = 10 + self->rank;
    SUCCEEDS(ucr_channel_put(channel, window, 8, window, 0, 8));
    SUCCEEDS(ucr_channel_put_with_signal(channel, window, 16, window, 0, 8));
    SUCCEEDS(ucr_channel_wait(channel));
    CHECK(words[1] == 10 + peer && words[2] == 10 + peer);
    SUCCEEDS(ucr_endpoint_put(communicator, theirs, window, 0, 8));
    SUCCEEDS(ucr_endpoint_add(communicator, all, UCR_DOUBLE, &half));
    SUCCEEDS(ucr_communicator_flush(communicator));
    SUCCEEDS(ucr_endpoint_get(communicator, window, 32, theirs, 8));
    SUCCEEDS(ucr_channel_signal(channel));
    SUCCEEDS(ucr_channel_wait(channel));
    CHECK(words[3] == 10 + peer && words[4] == words[0] && *(double *)&words[5] == 1);
    SUCCEEDS(ucr_communicator_barrier(communicator, 0));
    SUCCEEDS(ucr_channel_flush(channel));
    ucr_window_destroy(window);
    ucr_communicator_destroy(communicator);
}
