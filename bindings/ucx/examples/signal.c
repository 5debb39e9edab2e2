/*
 * UCR's additions from C: a put with a signal, a question about its path, and a receive that times
 * out. Two workers in one process stand for two ranks.
 *
 *   cc signal.c -I $UCX_PREFIX/include $(pkg-config --cflags --libs ucr)
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <ucr.h>

struct mailbox {
    _Atomic uint64_t delivered;
    char text[64];
};

static void expect(ucs_status_t wanted, ucs_status_t status)
{
    if (status != wanted) {
        fprintf(stderr, "%s\n", ucs_status_string(status));
        exit(1);
    }
}

static ucs_status_t wait_for(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
            ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    return status;
}

int main(void)
{
    static struct mailbox mailbox;
    const ucp_request_param_t defaults = {0};
    ucp_context_h context;
    ucp_worker_h sender, target;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    expect(UCS_OK, ucp_init(&params, NULL, &context));
    expect(UCS_OK, ucp_worker_create(context, &(ucp_worker_params_t){0}, &sender));
    expect(UCS_OK, ucp_worker_create(context, &(ucp_worker_params_t){0}, &target));

    /* The target publishes its address and a key. A real job would send both to the sender. */
    ucp_address_t *address;
    ucp_mem_h memory;
    void *packed_key;
    size_t length;
    ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = &mailbox,
        .length = sizeof mailbox,
    };
    expect(UCS_OK, ucp_worker_get_address(target, &address, &length));
    expect(UCS_OK, ucp_mem_map(context, &mapping, &memory));
    expect(UCS_OK, ucp_rkey_pack(context, memory, &packed_key, &length));

    ucp_ep_h ep;
    ucp_rkey_h key;
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    expect(UCS_OK, ucp_ep_create(sender, &peer, &ep));
    expect(UCS_OK, ucp_ep_rkey_unpack(ep, packed_key, &key));

    /* The target makes no call: it only watches the word. */
    const char text[] = "the data is there before the signal";
    ucr_signal_t signal = {UCP_ATOMIC_OP_ADD, 1, (uintptr_t)&mailbox.delivered, key};
    expect(UCS_OK, wait_for(sender, ucr_put_signal_nbx(ep, text, sizeof text,
                                                       (uintptr_t)mailbox.text, key, &signal,
                                                       &defaults)));
    while (atomic_load(&mailbox.delivered) == 0) {}
    puts(mailbox.text);

    ucr_path_t path;
    expect(UCS_OK, ucr_ep_query_path(ep, 1 << 20, UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_HOST, &path));
    printf("a message of 1 MiB would go by %s over %s\n", path.protocol, path.transport);

    ucs_status_ptr_t receive = ucp_tag_recv_nbx(target, NULL, 0, 0, 0, &defaults);
    expect(UCS_OK, ucr_request_set_timeout(receive, 0.01));
    expect(UCS_ERR_TIMED_OUT, wait_for(target, receive));
    puts("nobody sent a message within 10 ms");

    ucp_rkey_destroy(key);
    expect(UCS_OK, wait_for(sender, ucp_ep_close_nbx(ep, &defaults)));
    ucp_rkey_buffer_release(packed_key);
    ucp_worker_release_address(target, address);
    expect(UCS_OK, ucp_mem_unmap(context, memory));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(target);
    ucp_cleanup(context);
    return strcmp(mailbox.text, text) != 0;
}
