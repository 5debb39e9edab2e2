/* Short messages between two workers of one thread, for counting instructions under callgrind.
 *
 *   short_path COUNT
 *
 * Each of COUNT rounds posts a receive, sends 8 bytes over shared memory, progresses both workers
 * once, and frees the request. Only the function `rounds` is meant to be counted. */
#include "bench.h"

#include <ucp/api/ucp.h>

static ucp_worker_h workers[2];
static ucp_ep_h endpoint;
static const ucp_request_param_t plain;

static void finish(void *request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        do {
            ucp_worker_progress(workers[0]);
            ucp_worker_progress(workers[1]);
        } while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS);
        ucp_request_free(request);
    }
    REQUIRE(status == UCS_OK, "request: %s", ucs_status_string(status));
}

static inline void exchange(uint64_t count)
{
    for (uint64_t sent = 1, received = 0; sent <= count; sent++) {
        void *receive = ucp_tag_recv_nbx(workers[1], &received, 8, 7, UINT64_MAX, &plain);
        finish(ucp_tag_send_nbx(endpoint, &sent, 8, 7, &plain));
        finish(receive);
        REQUIRE(received == sent, "a wrong message");
    }
}

__attribute__((noipa)) void rounds(uint64_t count) { exchange(count); }

int main(int argc, char **argv)
{
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t defaults = {0};

    REQUIRE(argc == 2, "usage: %s COUNT", argv[0]);
    REQUIRE(ucp_init(&features, NULL, &context) == UCS_OK, "ucp_init");
    for (int i = 0; i < 2; i++)
        REQUIRE(ucp_worker_create(context, &defaults, &workers[i]) == UCS_OK, "ucp_worker_create");
    REQUIRE(ucp_worker_get_address(workers[1], &address, &length) == UCS_OK, "no address");
    ucp_ep_params_t to_peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    REQUIRE(ucp_ep_create(workers[0], &to_peer, &endpoint) == UCS_OK, "ucp_ep_create");

    exchange(2000);
    rounds(strtoull(argv[1], NULL, 10));

    finish(ucp_ep_close_nbx(endpoint, &plain));
    ucp_worker_release_address(workers[1], address);
    for (int i = 0; i < 2; i++)
        ucp_worker_destroy(workers[i]);
    ucp_cleanup(context);
    return 0;
}
