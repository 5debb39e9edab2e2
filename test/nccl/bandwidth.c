/* The plugin's own bandwidth, with no kernel beside it. Nothing here passes or fails by its figure. */
#include "suite.h"

/* As NCCL sends: eight slots, each used again as soon as it is done. The last lap is checked. */
static void measure(int type)
{
    enum { DEPTH = 8, LAPS = 128, BATCHES = 5 };
    Link link = open_link();
    static const size_t sizes[] = {64, 8 * KIB, 512 * KIB, 4 * MIB, 0};
    for (size_t size, next = 0; (size = sizes[next]); next++) {
        Buffer buffer = type == HOST_POINTER ? new_buffer(&link, DEPTH * size, type)
                                             : new_mapped_buffer(&link, DEPTH * size);
        Transfer slots[DEPTH];
        double rates[BATCHES];
        for (int batch = -1; batch < BATCHES; batch++) {
            int count = DEPTH * LAPS * (size < 512 * KIB ? 16 : 512.0 * KIB / size);
            for (int i = 0; i < DEPTH; i++)
                slots[i] = prepare(&link, part(buffer, i * size, size), size, 0);
            barrier();
            double start = now();
            for (int started = 0, done = 0, over; done < count; done += over) {
                while (started < count && started < done + DEPTH && try_start(&slots[started % DEPTH]))
                    started++;
                over = 0;
                if (done < started) OK(net->test(slots[done % DEPTH].request, &over, NULL));
                if (over) slots[done % DEPTH].request = NULL;
            }
            double rate = count * size / (now() - start) / 1e9;
            for (int i = 0; i < DEPTH && rank == link.to; i++)
                check_received(slots[i].buffer, size, slots[i].seed);
            int at = batch;
            for (; at > 0 && rates[at - 1] > rate; at--)
                rates[at] = rates[at - 1];
            if (at >= 0) rates[at] = rate;
        }
        if (rank == link.to)
            printf("%s buffers of %zu B: %.3g GB/s (%.3g to %.3g), %.3g us each\n",
                   type == CUDA_POINTER ? "GPU" : "host", size, rates[BATCHES / 2], rates[0],
                   rates[BATCHES - 1], size / rates[BATCHES / 2] / 1e3);
        free_buffer(&link, buffer);
    }
    close_links(&link, 1);
}

static void host_bandwidth(void) { measure(HOST_POINTER); }

static void gpu_bandwidth(void) { measure(CUDA_POINTER); }

const Scenario measurements[] = {
    {"host-bandwidth", 2, .run = host_bandwidth},
    {"gpu-bandwidth", 2, gpu_bandwidth, .needs = GPU},
    {0},
};
