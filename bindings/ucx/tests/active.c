/* Active messages from `a` to `b`, in the new interface and the old. */
#include "sides.h"

static struct {
    int count;
    ucs_status_t answer;
    char header[16], order[64];
    void *data;
    size_t length;
    ucp_am_recv_param_t param;
} got;

static ucs_status_t handle(void *arg, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(arg == &got && header_length <= sizeof got.header);
    memcpy(got.header, header, header_length);
    got.order[got.count++] = got.header[0];
    got.data = data;
    got.length = length;
    got.param = *param;
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV || has_pattern(data, length, 6));
    return got.answer;
}

static ucs_status_t handle_old(void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    CHECK(has_pattern(data, length, 6));
    got.order[got.count++] = 'o';
    return UCS_OK;
}

static void set_handler(struct side *side, unsigned flags)
{
    handle_active(side, handle, &got, flags);
}

static void *send_active(ucp_ep_h ep, size_t length, unsigned flags)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    return ucp_am_send_nbx(ep, 1, "new", 4, pattern(length, 6), length, &param);
}

static void ignore(void *request, ucs_status_t status) {}

CASE(old_and_new_active_messages_keep_one_order)
{
    void *sends[8];
    open_pair();
    set_handler(&b, 0);
    OK(ucp_worker_set_am_handler(b.worker, 0, handle_old, NULL, UCP_AM_FLAG_WHOLE_MSG));
    for (int i = 0; i < 8; i += 2) {
        size_t size = i % 4 ? 8 : LARGE;
        sends[i] = ucp_am_send_nb(a.ep, 0, pattern(size, 6), size, ucp_dt_make_contig(1), ignore, 0);
        sends[i + 1] = send_active(a.ep, 8, 0);
    }
    for (int i = 0; i < 8; i++)
        OK(finish(sends[i]));
    UNTIL(got.count == 8);
    CHECK(strcmp(got.order, "onononon") == 0);
}

static void note_data(void *request, ucs_status_t status, size_t length, void *seen)
{
    note_failure(seen, NULL, status);
    ((struct seen *)seen)->info.length = length;
}

/* The request_init of sides.c fails on UCR's own thread. */
CASE(a_message_for_an_absent_owner_runs_none_of_its_code)
{
    open_side(&a);
    open_side(&b);
    set_handler(&b, 0);
    a.ep = connect_to(&a, address_of(&b), NULL);
    void *send = send_active(a.ep, 8, 0);
    while (UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS)
        ucp_worker_progress(a.worker);
    usleep(20000);
    CHECK(got.count == 0);
    OK(finish(send));
    UNTIL(got.count == 1);
}

CASE(rendezvous_data_is_fetched_later_and_calls_back_later)
{
    unsigned char *room = malloc(LARGE);
    open_pair();
    set_handler(&b, 0);
    got.answer = UCS_INPROGRESS;
    for (size_t size = 1; size <= LARGE; size *= 2048) {
        struct seen seen = {0};
        got.count = 0;
        void *send = send_active(a.ep, size, UCP_AM_SEND_FLAG_RNDV);
        UNTIL(got.count);
        CHECK(got.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV && got.length == size);
        ucp_request_param_t param = on_send(&seen);
        param.cb.recv_am = note_data;
        void *receive = ucp_am_recv_data_nbx(b.worker, got.data, room, size, &param);
        CHECK(UCS_PTR_IS_PTR(receive) && seen.calls == 0);
        OK(finish(receive));
        OK(finish(send));
        CHECK(seen.calls == 1 && seen.info.length == size && has_pattern(room, size, 6));
    }
}

CASE(dropped_rendezvous_data_still_completes_the_sender)
{
    open_pair();
    set_handler(&b, 0);
    OK(finish(send_active(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV)));
    got.answer = UCS_INPROGRESS;
    void *send = send_active(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV);
    UNTIL(got.count == 2);
    ucp_am_data_release(b.worker, got.data);
    OK(finish(send));
}

CASE(a_handlers_error_reaches_the_sender_of_a_rendezvous)
{
    open_pair();
    set_handler(&b, 0);
    ucs_status_t answers[] = {UCS_ERR_REJECTED, UCS_ERR_UNSUPPORTED, UCS_ERR_NO_MEMORY,
                              UCS_ERR_CANCELED, UCS_ERR_MESSAGE_TRUNCATED, UCS_ERR_NO_ELEM};
    for (int i = 0; i < 6; i++) {
        got.answer = answers[i];
        IS(answers[i], finish(send_active(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV)));
    }
    CHECK(logged("rejected the message") == 6);
}

CASE(a_receive_that_is_refused_still_takes_its_descriptor)
{
    ucp_request_param_t list = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                .datatype = ucp_dt_make_iov()};
    open_pair();
    set_handler(&b, 0);
    got.answer = UCS_INPROGRESS;
    void *send = send_active(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV);
    UNTIL(got.count);
    IS(UCS_ERR_INVALID_PARAM, finish(ucp_am_recv_data_nbx(b.worker, got.data, NULL, 1, &list)));
    OK(finish(send));
    CHECK(logged("is null") == 1);
}

CASE(persistent_eager_data_outlives_its_handler)
{
    unsigned char room[100];
    open_pair();
    set_handler(&b, UCP_AM_FLAG_PERSISTENT_DATA);
    got.answer = UCS_INPROGRESS;
    OK(finish(send_active(a.ep, 100, 0)));
    UNTIL(got.count == 1);
    void *first = got.data;
    OK(finish(send_active(a.ep, LARGE, UCP_AM_SEND_FLAG_EAGER)));
    UNTIL(got.count == 2);
    CHECK(got.param.recv_attr == UCP_AM_RECV_ATTR_FLAG_DATA && has_pattern(got.data, LARGE, 6));
    ucp_am_data_release(b.worker, got.data);
    CHECK(has_pattern(first, 100, 6));
    OK(finish(ucp_am_recv_data_nbx(b.worker, first, room, 100, &plain)));
    CHECK(has_pattern(room, 100, 6));
}

CASE(a_reply_goes_back_through_the_endpoint_in_the_message)
{
    open_side(&a);
    open_side(&b);
    a.ep = connect_to(&a, address_of(&b), NULL);
    set_handler(&a, 0);
    set_handler(&b, 0);
    OK(finish(send_active(a.ep, 8, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(got.count == 1);
    CHECK(got.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    OK(finish(send_active(got.param.reply_ep, 0, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(got.count == 2);
    CHECK(got.length == 0 && got.param.reply_ep == a.ep);
}

/* Opens `a`, which has `b` make an endpoint for replies. */
static ucp_ep_h call_b(void)
{
    open_side(&a);
    a.ep = connect_to(&a, address_of(&b), NULL);
    got.count = 0;
    OK(finish(send_active(a.ep, 8, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(got.count == 1);
    return got.param.reply_ep;
}

CASE(an_endpoint_for_replies_does_not_outweigh_a_forced_close)
{
    open_side(&b);
    set_handler(&b, 0);
    call_b();
    ucp_ep_h to_a = connect_to(&b, address_of(&a), NULL);
    void *send = ucp_tag_send_nbx(to_a, pattern(LARGE, 0), LARGE, 2, &plain);
    OK(finish(ucp_ep_close_nb(to_a, UCP_EP_CLOSE_MODE_FORCE)));
    IS(UCS_ERR_CANCELED, finish(send));
    /* `a` may or may not have logged its loss by now. */
    logged("ERROR");
}

CASE(endpoints_for_replies_let_go_of_clients_that_have_left)
{
    open_side(&b);
    set_handler(&b, 0);
    ucp_ep_h first = call_b();
    for (int client = 0; client < 16; client++) {
        close_side(&a);
        call_b();
    }
    IS(UCS_ERR_CONNECTION_RESET, finish(send_active(first, 8, 0)));
    IS(UCS_ERR_CONNECTION_RESET, finish(ucp_ep_flush_nbx(first, &plain)));
    OK(finish(ucp_ep_close_nbx(first, &plain)));
    CHECK(logged("the endpoint is closed") == 1);
}

CASE(a_header_beyond_the_stated_limit_is_refused)
{
    open_pair();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &attr));
    size_t length = attr.max_am_header + 1;
    void *send = ucp_am_send_nbx(a.ep, 1, pattern(length, 0), length, NULL, 0, &plain);
    IS(UCS_ERR_INVALID_PARAM, finish(send));
    CHECK(logged("header") == 1);
}
