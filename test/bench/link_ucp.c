/* The link through UCX's C interface alone, for hosts that have a GPU and no MPI. */
#include "bench.h"

#include <ucp/api/ucp.h>

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static const ucp_request_param_t plain;
static void *requests[MOST_POSTED];
static int posted;

static void succeed(ucs_status_t status, const char *what)
{
    REQUIRE(status == UCS_OK, "%s: %s", what, ucs_status_string(status));
}

static void progress(void) { ucp_worker_progress(worker); }

static void finish(void *request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            progress();
        ucp_request_free(request);
    }
    succeed(status, "request");
}

void link_start(void) { pair_start(); }

void link_open(void)
{
    static char peer[65536] __attribute__((aligned(8)));
    ucp_address_t *address;
    size_t length;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_ep_params_t to_peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                               .address = (const ucp_address_t *)peer};

    succeed(ucp_init(&features, NULL, &context), "ucp_init");
    succeed(ucp_worker_create(context, &single, &worker), "ucp_worker_create");
    succeed(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    pair_write(address, length);
    pair_read(peer, sizeof peer, NULL);
    ucp_worker_release_address(worker, address);
    succeed(ucp_ep_create(worker, &to_peer, &endpoint), "ucp_ep_create");
}

void link_close(void)
{
    link_share(0);
    finish(ucp_ep_close_nbx(endpoint, &plain));
    link_share(0);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    pair_finish();
}

void link_send(const void *buffer, size_t size, int tag)
{
    finish(ucp_tag_send_nbx(endpoint, buffer, size, tag, &plain));
}

void link_receive(void *buffer, size_t size, int tag)
{
    finish(ucp_tag_recv_nbx(worker, buffer, size, tag, UINT64_MAX, &plain));
}

void link_post_send(const void *buffer, size_t size, int tag)
{
    requests[posted++] = ucp_tag_send_nbx(endpoint, buffer, size, tag, &plain);
}

void link_post_receive(void *buffer, size_t size, int tag)
{
    requests[posted++] = ucp_tag_recv_nbx(worker, buffer, size, tag, UINT64_MAX, &plain);
}

void link_wait_all(void)
{
    for (int i = 0; i < posted; i++)
        finish(requests[i]);
    posted = 0;
}

long link_share(long value) { return pair_share(value, progress); }
