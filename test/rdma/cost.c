/* Plays ping-pong between rxe0 and rxe1 through UCX's C interface, and prints what one message costs
 * once the connection is warm: "SIZE PACKETS WORK_REQUESTS REGISTRATIONS MICROSECONDS". */
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../harness/check.h"

static struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    ucp_ep_h endpoint;
    char *buffer;
} sides[2];

static const ucp_request_param_t plain;
extern _Atomic long work_requests, registrations;

static void open_side(struct side *side, const char *port)
{
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t defaults = {0};
    size_t length;
    setenv("UCX_NET_DEVICES", port, 1);
    CHECK(ucp_init(&features, NULL, &side->context) == UCS_OK);
    CHECK(ucp_worker_create(side->context, &defaults, &side->worker) == UCS_OK);
    CHECK(ucp_worker_get_address(side->worker, &side->address, &length) == UCS_OK);
    side->buffer = aligned_alloc(4096, 1 << 20);
}

static void finish(void *request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(sides[0].worker), ucp_worker_progress(sides[1].worker);
        ucp_request_free(request);
    }
    CHECK(status == UCS_OK);
}

static void play(size_t size, int messages)
{
    for (int number = 0; number < messages; number++) {
        struct side *from = &sides[number % 2], *to = &sides[1 - number % 2];
        from->buffer[0] = from->buffer[size - 1] = ~to->buffer[0];
        void *receive = ucp_tag_recv_nbx(to->worker, to->buffer, size, 0, 0, &plain);
        finish(ucp_tag_send_nbx(from->endpoint, from->buffer, size, 0, &plain));
        finish(receive);
        CHECK(to->buffer[0] == from->buffer[0] && to->buffer[size - 1] == from->buffer[0]);
    }
}

static long packets_sent(int device)
{
    char path[100];
    long count;
    sprintf(path, "/sys/class/infiniband/rxe%d/ports/1/hw_counters/sent_pkts", device);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%ld", &count) == 1);
    fclose(file);
    return count;
}

/* The kernel refreshes its counters every 10 ms, and the last acknowledgement takes a moment. */
static long settled_packets(void)
{
    const struct timespec pause = {.tv_nsec = 300000000};
    long before, now = -1;
    do {
        nanosleep(&pause, NULL);
        before = now, now = packets_sent(0) + packets_sent(1);
    } while (now != before);
    return now;
}

static void measure(size_t size, int messages)
{
    struct timespec start, end;
    play(size, messages / 4);
    long packets = settled_packets();
    long posted = work_requests, pinned = registrations;
    clock_gettime(CLOCK_MONOTONIC, &start);
    play(size, messages);
    clock_gettime(CLOCK_MONOTONIC, &end);
    posted = work_requests - posted;
    pinned = registrations - pinned;
    packets = settled_packets() - packets;
    double time = 1e6 * (end.tv_sec - start.tv_sec) + 1e-3 * (end.tv_nsec - start.tv_nsec);
    printf("%zu %.3f %.3f %.3f %.0f\n", size, (double)packets / messages,
           (double)posted / messages, (double)pinned / messages, time / messages);
    CHECK(posted >= messages && registrations > 0);
}

int main(void)
{
    open_side(&sides[0], "rxe0:1");
    open_side(&sides[1], "rxe1:1");
    for (int side = 0; side < 2; side++) {
        ucp_ep_params_t to_peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                   .address = sides[1 - side].address};
        CHECK(ucp_ep_create(sides[side].worker, &to_peer, &sides[side].endpoint) == UCS_OK);
    }
    measure(8, 1000);
    measure(8 << 10, 400);
    measure(1 << 20, 16);
    fflush(stdout);
    _exit(0);
}
