/* What MPI libraries assume of requests, beyond what UCX's headers say. */
#include "sides.h"

#include <math.h>
#include <pthread.h>
#include <ucr.h>

static char byte;

static void *post(const ucp_request_param_t *param)
{
    void *request = ucp_tag_recv_nbx(b.worker, &byte, 1, 1, ALL_BITS, param);
    CHECK(UCS_PTR_IS_PTR(request));
    return request;
}

static void send_byte(char value)
{
    OK(finish(ucp_tag_send_nbx(a.ep, &value, 1, 1, &plain)));
}

CASE(a_slot_is_initialised_once_and_keeps_its_user_area)
{
    enum { COUNT = 500 };
    struct area *requests[COUNT];
    int inits = 0, marked = 0;
    open_pair();
    settle();
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COUNT; i++) {
            requests[i] = post(&plain);
            CHECK(requests[i]->initialised == 1 && (uintptr_t)requests[i] % 8 == 0);
            marked += requests[i]->mark;
            requests[i]->mark = 1;
        }
        CHECK(round == 0 || request_inits == inits);
        inits = request_inits;
        for (int i = 0; i < COUNT; i++) {
            ucp_request_cancel(b.worker, requests[i]);
            IS(UCS_ERR_CANCELED, finish(requests[i]));
        }
    }
    CHECK(marked == COUNT && request_cleanups == 0);
    close_side(&a);
    close_side(&b);
    CHECK(request_cleanups == request_inits);
}

/* MPI_Recv passes the end of a piece of its stack, and never looks at what the call returns. */
CASE(a_supplied_request_holds_every_outcome)
{
    open_pair();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(b.context, &attr));
    size_t whole = attr.request_size + 16;
    unsigned char *storage = malloc(whole), *end = storage + 8 + attr.request_size;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = end};

    for (int early = 0; early < 2; early++) {
        for (size_t room = 2; room <= 4; room += 2) {
            char text[4] = "";
            ucp_tag_recv_info_t info;
            memset(storage, 0xa5, whole);
            if (!early)
                ucp_tag_recv_nbx(b.worker, text, room, 7, 0xff, &param);
            OK(finish(ucp_tag_send_nbx(a.ep, "abc", 3, 0x107, &plain)));
            settle();
            if (early)
                ucp_tag_recv_nbx(b.worker, text, room, 7, 0xff, &param);
            IS(room < 3 ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK, ucp_request_test(end, &info));
            CHECK(info.sender_tag == 0x107 && info.length == 3);
            CHECK(strcmp(text, room < 3 ? "ab" : "abc") == 0);
            CHECK(storage[7] == 0xa5 && end[0] == 0xa5);
        }
    }

    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = UCP_DATATYPE_STRIDED;
    ucp_tag_recv_nbx(b.worker, &byte, 1, 7, ALL_BITS, &param);
    IS(UCS_ERR_UNSUPPORTED, ucp_request_check_status(end));
    CHECK(logged("datatype") == 1);
}

CASE(free_drops_the_callback_and_release_keeps_it)
{
    struct seen freed = {0}, released = {0};
    open_pair();
    ucp_request_param_t param = on_receive(&freed);
    ucp_request_free(post(&param));
    send_byte('f');
    UNTIL(byte == 'f');
    param = on_receive(&released);
    ucp_request_release(post(&param));
    send_byte('r');
    UNTIL(released.calls);
    CHECK(byte == 'r' && freed.calls == 0);
}

static int countdown;

static void receive_again(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    OK(status);
    OK(ucp_request_check_status(request));
    (countdown % 2 ? ucp_request_free : ucp_request_release)(request);
    if (--countdown > 0) {
        ucp_datatype_t bytes = ucp_dt_make_contig(1);
        CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nb(b.worker, &byte, 1, bytes, 1, ALL_BITS, receive_again)));
        void *send = ucp_tag_send_nbx(b.ep, "x", 1, 1, &plain);
        if (UCS_PTR_IS_PTR(send))
            ucp_request_free(send);
    }
}

CASE(a_callback_frees_its_request_and_starts_others)
{
    open_side(&b);
    b.ep = connect_to(&b, address_of(&b), NULL);
    countdown = 1000;
    ucp_tag_recv_nb(b.worker, &byte, 1, ucp_dt_make_contig(1), 1, ALL_BITS, receive_again);
    OK(finish(ucp_tag_send_nbx(b.ep, "x", 1, 1, &plain)));
    UNTIL(countdown == 0);
    CHECK(request_inits < 500);
}

CASE(a_waiting_message_calls_back_inside_the_receive)
{
    struct seen seen = {0};
    open_pair();
    send_byte('w');
    settle();
    ucp_request_param_t param = on_receive(&seen);
    void *request = post(&param);
    CHECK(seen.calls == 1 && seen.info.length == 1 && byte == 'w');
    ucp_request_cancel(b.worker, request);
    OK(finish(request));

    /* MPICH does not survive that for a receive from any source. */
    send_byte('a');
    settle();
    request = ucp_tag_recv_nbx(b.worker, &byte, 1, 0, 0, &param);
    CHECK(seen.calls == 1);
    OK(finish(request));
    CHECK(seen.calls == 2 && byte == 'a');

    ucp_tag_recv_info_t info = {0};
    param = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO,
                                  .recv_info.tag_info = &info};
    send_byte('i');
    settle();
    CHECK(ucp_tag_recv_nbx(b.worker, &byte, 1, 0, 0, &param) == NULL);
    CHECK(info.sender_tag == 1 && info.length == 1 && byte == 'i');
}

CASE(a_send_never_calls_back_inside_the_call)
{
    unsigned char *data = pattern(LARGE, 0), *room = malloc(LARGE);
    open_pair();
    ucp_ep_h eps[] = {a.ep, connect_to(&b, address_of(&b), NULL)};
    for (int i = 0; i < 2; i++) {
        for (size_t size = 1; size <= LARGE; size *= 8) {
            struct seen seen = {0};
            ucp_request_param_t param = on_send(&seen);
            void *receive = ucp_tag_recv_nbx(b.worker, room, size, 2, ALL_BITS, &plain);
            void *send = ucp_tag_send_nbx(eps[i], data, size, 2, &param);
            CHECK(seen.calls == 0);
            OK(finish(send));
            OK(finish(receive));
            CHECK(seen.calls == (send != NULL) && has_pattern(room, size, 0));
        }
    }
}

CASE(cancel_calls_back_inside_the_call)
{
    struct seen seen = {0};
    open_pair();
    ucp_request_param_t param = on_receive(&seen);
    void *request = post(&param);
    CHECK(!ucp_request_is_completed(request));
    ucp_request_cancel(b.worker, request);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED && ucp_request_is_completed(request));
    ucp_request_cancel(b.worker, request);
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS};
    OK(ucp_request_query(request, &attr));
    CHECK(seen.calls == 1 && attr.status == UCS_ERR_CANCELED);
}

/* ucxx takes an unknown memory type for a failed query, and its tests read the text. */
static void is_described(void *request, const char *length)
{
    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING};
    OK(ucp_worker_query(a.worker, &worker));
    char text[worker.max_debug_string];
    ucp_request_attr_t attr = {
        .field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE | UCP_REQUEST_ATTR_FIELD_INFO_STRING |
                      UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = text,
        .debug_string_size = sizeof text,
    };
    OK(ucp_request_query(request, &attr));
    CHECK(attr.mem_type == (length ? UCS_MEMORY_TYPE_HOST : UCS_MEMORY_TYPE_UNKNOWN));
    CHECK(length ? strstr(text, length) && strstr(text, "host") : !!strstr(text, "no debug info"));
}

CASE(a_query_gives_a_requests_length_and_memory)
{
    unsigned char *room = malloc(LARGE);
    size_t length;
    open_pair();
    settle();
    void *receive = ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &plain);
    is_described(receive, "length 4194304");
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 1, &plain);
    is_described(send, "length 4194304");
    UNTIL(ucp_request_is_completed(receive));
    is_described(receive, "length 4194304");
    OK(finish(send));
    struct window window = expose(room, LARGE, 0);
    void *get = ucp_get_nbx(a.ep, malloc(100), 100, window.remote, window.rkey, &plain);
    is_described(get, "length 100");
    OK(finish(get));
    is_described(ucp_stream_recv_nbx(b.ep, room, 1, &length, &plain), NULL);
}

CASE(cancel_ignores_what_is_no_request)
{
    char junk[512];
    open_pair();
    for (int byte = 0; byte < 2; byte++) {
        memset(junk, byte, sizeof junk);
        ucp_request_cancel(a.worker, junk + sizeof junk);
    }
}

CASE(a_cancelled_send_never_matches)
{
    ucp_tag_recv_info_t info;
    open_pair();
    void *send = ucp_tag_send_sync_nbx(a.ep, "x", 1, 3, &plain);
    settle();
    ucp_request_cancel(a.worker, send);
    IS(UCS_ERR_CANCELED, finish(send));
    CHECK(ucp_tag_probe_nb(b.worker, 3, ALL_BITS, 0, &info) == NULL);
}

CASE(a_timeout_ends_an_unmatched_request)
{
    open_pair();
    void *receive = post(&plain), *send = ucp_tag_send_sync_nbx(a.ep, "x", 1, 3, &plain);
    IS(UCS_ERR_INVALID_PARAM, ucr_request_set_timeout(receive, -1));
    IS(UCS_ERR_INVALID_PARAM, ucr_request_set_timeout(receive, NAN));
    OK(ucr_request_set_timeout(NULL, 1));
    OK(ucr_request_set_timeout(receive, 0));
    OK(ucr_request_set_timeout(send, 0.001));
    IS(UCS_ERR_TIMED_OUT, finish(receive));
    IS(UCS_ERR_TIMED_OUT, finish(send));
    CHECK(logged("not a number of seconds") == 2);
}

static void *exchange_many(void *tag)
{
    for (int i = 0; i < 2000; i++) {
        int got = -1;
        void *receive = ucp_tag_recv_nbx(b.worker, &got, sizeof got, (uintptr_t)tag, ALL_BITS, &plain);
        OK(finish(ucp_tag_send_nbx(a.ep, &i, sizeof i, (uintptr_t)tag, &plain)));
        OK(finish(receive));
        CHECK(got == i);
    }
    return NULL;
}

CASE(threads_share_a_worker_and_its_pool)
{
    pthread_t threads[4];
    open_pair();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE, .max_am_header = 7};
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(attr.thread_mode == UCS_THREAD_MODE_MULTI && attr.max_am_header == 7);
    for (uintptr_t i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, exchange_many, (void *)i) == 0);
    for (int i = 0; i < 4; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

CASE(a_worker_is_destroyed_with_requests_and_messages_left)
{
    struct seen seen = {0}, sent = {0};
    ucp_tag_recv_info_t info;
    open_pair();
    ucp_request_param_t param = on_receive(&seen);
    post(&param);
    param = on_send(&sent);
    ucp_request_release(ucp_tag_send_sync_nbx(b.ep, "x", 1, 7, &param));
    OK(finish(ucp_tag_send_nbx(a.ep, "left", 4, 8, &plain)));
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 9, &plain)));
    UNTIL(ucp_tag_probe_nb(b.worker, 9, ALL_BITS, 1, &info));
    close_side(&b);
    close_side(&a);
    CHECK(seen.calls == 0 && request_cleanups == request_inits);
    /* NIXL frees a notification in its callback. */
    CHECK(sent.calls == 1 && sent.status == UCS_ERR_CANCELED);
}
