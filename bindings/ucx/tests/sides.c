#include "sides.h"

#include <sched.h>
#include <sys/prctl.h>

static bool log_was_read;

struct side a, b;
const ucp_request_param_t plain;
int request_inits, request_cleanups;

void expect_status(const char *file, int line, const char *call, ucs_status_t wanted,
                   ucs_status_t status)
{
    if (status != wanted)
        FAIL("%s:%d: %s returned %s", file, line, call, ucs_status_string(status));
}

int logged(const char *text)
{
    int count = 0;
    log_was_read = true;
    for (char *line = strtok(own_log(), "\n"); line; line = strtok(NULL, "\n"))
        count += strstr(line, text) != NULL;
    return count;
}

static void init_request(void *request)
{
    char thread[16];
    CHECK(prctl(PR_GET_NAME, thread) == 0 && strcmp(thread, "ucr-service") != 0);
    *(struct area *)request = (struct area){.initialised = 1};
    request_inits++;
}

static void clean_request(void *request)
{
    request_cleanups += ((struct area *)request)->initialised;
}

void open_side(struct side *side)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                    UCP_FEATURE_WAKEUP | UCP_FEATURE_STREAM | UCP_FEATURE_AM,
        .request_size = sizeof(struct area),
        .request_init = init_request,
        .request_cleanup = clean_request,
    };
    /* Open MPI leaves the flags, and every field outside the mask, uninitialised. */
    ucp_worker_params_t worker;
    memset(&worker, 0xff, sizeof worker);
    worker.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS |
                        UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    worker.thread_mode = UCS_THREAD_MODE_MULTI;
    worker.client_id = (uintptr_t)side;
    OK(ucp_init(&params, NULL, &side->context));
    OK(ucp_worker_create(side->context, &worker, &side->worker));
}

void close_side(struct side *side)
{
    if (side->worker) {
        ucp_worker_destroy(side->worker);
        ucp_cleanup(side->context);
    }
    *side = (struct side){0};
}

void *address_of(struct side *side)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(side->worker, &address, &length));
    CHECK(length <= ADDRESS_ROOM);
    void *padded = memcpy(calloc(1, ADDRESS_ROOM), address, length);
    ucp_worker_release_address(side->worker, address);
    return padded;
}

void note_failure(void *seen, ucp_ep_h ep, ucs_status_t status)
{
    ((struct seen *)seen)->calls++;
    ((struct seen *)seen)->status = status;
}

ucp_ep_h connect_with(struct side *side, const void *address, struct seen *failure,
                      ucp_ep_params_t params)
{
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){note_failure, failure};
    if (failure)
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    OK(ucp_ep_create(side->worker, &params, &ep));
    return ep;
}

ucp_ep_h connect_to(struct side *side, const void *address, struct seen *failure)
{
    return connect_with(side, address, failure, (ucp_ep_params_t){0});
}

void open_pair(void)
{
    open_side(&a);
    open_side(&b);
    a.ep = connect_to(&a, address_of(&b), NULL);
    b.ep = connect_to(&b, address_of(&a), NULL);
}

struct window register_memory(ucs_memory_type_t type, void *address, size_t length, unsigned flags,
                              char key[KEY_ROOM])
{
    struct window window = {0};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = flags,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                         UCP_MEM_ATTR_FIELD_MEM_TYPE};
    void *packed;
    size_t packed_length;
    OK(ucp_mem_map(b.context, &params, &window.memh));
    OK(ucp_mem_query(window.memh, &attr));
    CHECK(attr.length >= length && attr.mem_type == type);
    CHECK(!address || attr.address == address);
    OK(ucp_rkey_pack(b.context, window.memh, &packed, &packed_length));
    CHECK(packed_length <= KEY_ROOM);
    memcpy(key, packed, packed_length);
    ucp_rkey_buffer_release(packed);
    window.bytes = attr.address;
    window.remote = (uintptr_t)attr.address;
    return window;
}

struct window expose_as(ucs_memory_type_t type, void *address, size_t length, unsigned flags)
{
    char key[KEY_ROOM];
    struct window window = register_memory(type, address, length, flags, key);
    OK(ucp_ep_rkey_unpack(a.ep, key, &window.rkey));
    return window;
}

void withdraw(struct window window)
{
    ucp_rkey_destroy(window.rkey);
    OK(ucp_mem_unmap(b.context, window.memh));
}

void handle_active(struct side *side, ucp_am_recv_callback_t handler, void *arg, unsigned flags)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = 1,
        .flags = flags,
        .cb = handler,
        .arg = arg,
    };
    OK(ucp_worker_set_am_recv_handler(side->worker, &param));
}

void progress(void)
{
    unsigned events = a.worker ? ucp_worker_progress(a.worker) : 0;
    events += b.worker ? ucp_worker_progress(b.worker) : 0;
    if (events == 0)
        sched_yield();
}

ucs_status_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

void settle(void)
{
    const ucp_tag_t tag = 0x5e771e;
    OK(finish(ucp_tag_send_nbx(a.ep, NULL, 0, tag, &plain)));
    OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, tag, ALL_BITS, &plain)));
}

static void note_send(void *request, ucs_status_t status, void *seen)
{
    note_failure(seen, NULL, status);
}

static void note_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                         void *seen)
{
    note_failure(seen, NULL, status);
    ((struct seen *)seen)->info = *info;
}

ucp_request_param_t on_word(ucp_request_param_t param, void *reply)
{
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | (reply ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    param.datatype = ucp_dt_make_contig(8);
    param.reply_buffer = reply;
    return param;
}

ucp_request_param_t on_send(struct seen *seen)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.send = note_send,
        .user_data = seen,
    };
}

ucp_request_param_t on_receive(struct seen *seen)
{
    ucp_request_param_t param = on_send(seen);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param.cb.recv = note_receive;
    return param;
}

static void play(const Case *it)
{
    it->run();
    close_side(&a);
    close_side(&b);
    CHECK(log_was_read || logged("") == 0);
}

int main(int argc, char **argv)
{
    return run_cases(choose_cases(argv + 1), (Suite){.seconds = 30, .play = play, .forks = true});
}
