/* With UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL a call is over when it returns, or has done nothing. */
#include "sides.h"

#include <ucr.h>

static const ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};

static bool is_done(ucs_status_ptr_t returned)
{
    CHECK(returned == NULL || returned == UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE));
    return returned == NULL;
}

/* Sends until one is refused, with a receiver that makes no call, and then more slowly. */
CASE(forced_sends_arrive_once_each_and_in_order)
{
    enum { COUNT = 3000, WORDS = 500 };
    int words[WORDS] = {0}, refusals = 0;
    ucp_tag_recv_info_t info;
    open_pair();
    for (int sent = 0, received = 0; received < COUNT;) {
        words[0] = words[WORDS - 1] = sent;
        if (sent < COUNT && is_done(ucp_tag_send_nbx(a.ep, words, sizeof words, 1, &forced))) {
            sent++;
            continue;
        }
        refusals += sent < COUNT;
        progress();
        while (is_done(ucp_tag_recv_nbx(b.worker, words, sizeof words, 1, ALL_BITS, &forced))) {
            CHECK(words[0] == received && words[WORDS - 1] == received);
            received++;
        }
    }
    settle();
    CHECK(refusals > 0 && !ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
}

CASE(a_forced_send_that_needs_its_receiver_sends_nothing)
{
    ucp_request_param_t rendezvous = forced;
    ucp_tag_recv_info_t info;
    rendezvous.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    rendezvous.flags = UCP_AM_SEND_FLAG_RNDV;
    open_pair();
    settle();
    CHECK(!is_done(ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 1, &forced)));
    CHECK(!is_done(ucp_stream_send_nbx(a.ep, pattern(LARGE, 0), LARGE, &forced)));
    CHECK(!is_done(ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &forced)));
    CHECK(!is_done(ucp_am_send_nbx(a.ep, 1, NULL, 0, "x", 1, &rendezvous)));
    settle();
    CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
    CHECK(!ucp_stream_recv_data_nb(b.ep, &info.length));
}

CASE(a_forced_receive_takes_only_a_message_that_is_here)
{
    unsigned char *room = calloc(1, LARGE);
    ucp_tag_recv_info_t info;
    ucp_dt_iov_t pieces[] = {{"ab", 2}, {"c", 2}};
    ucp_request_param_t list = forced;
    list.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    list.datatype = ucp_dt_make_iov();
    open_pair();
    CHECK(!is_done(ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &forced)));
    UNTIL(is_done(ucp_tag_send_nbx(a.ep, pieces, 2, 1, &list)));
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 3), LARGE, 1, &plain);
    settle();
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 1, &info);
    CHECK(is_done(ucp_tag_msg_recv_nbx(b.worker, room, LARGE, message, &forced)));
    CHECK(strcmp((char *)room, "abc") == 0);

    CHECK(!is_done(ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &forced)));
    CHECK((message = ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 1, &info)));
    CHECK(!is_done(ucp_tag_msg_recv_nbx(b.worker, room, LARGE, message, &forced)));
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, room, LARGE, message, &plain)));
    OK(finish(send));
    CHECK(has_pattern(room, LARGE, 3));
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param)
{
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

CASE(forced_active_messages_take_only_eager_data)
{
    unsigned char *room = calloc(1, LARGE);
    void *kept = NULL;
    open_pair();
    handle_active(&b, keep, &kept, UCP_AM_FLAG_PERSISTENT_DATA);
    UNTIL(is_done(ucp_am_send_nbx(a.ep, 1, "h", 1, "abc", 4, &forced)));
    UNTIL(kept);
    CHECK(is_done(ucp_am_recv_data_nbx(b.worker, kept, room, 4, &forced)));
    CHECK(strcmp((char *)room, "abc") == 0);

    kept = NULL;
    void *send = ucp_am_send_nbx(a.ep, 1, NULL, 0, pattern(LARGE, 4), LARGE, &plain);
    UNTIL(kept);
    CHECK(!is_done(ucp_am_recv_data_nbx(b.worker, kept, room, LARGE, &forced)));
    OK(finish(ucp_am_recv_data_nbx(b.worker, kept, room, LARGE, &plain)));
    OK(finish(send));
    CHECK(has_pattern(room, LARGE, 4));
}

CASE(a_forced_stream_receive_takes_all_that_it_needs_or_nothing)
{
    unsigned char *room = calloc(1, LARGE);
    ucp_request_param_t all = forced;
    size_t length;
    all.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    all.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    open_pair();
    CHECK(!is_done(ucp_stream_recv_nbx(b.ep, room, 4, &length, &forced)));
    UNTIL(is_done(ucp_stream_send_nbx(a.ep, "ab", 2, &forced)));
    settle();
    CHECK(!is_done(ucp_stream_recv_nbx(b.ep, room, 4, &length, &all)));
    UNTIL(is_done(ucp_stream_send_nbx(a.ep, "c", 2, &forced)));
    UNTIL(is_done(ucp_stream_recv_nbx(b.ep, room, 4, &length, &all)));
    CHECK(length == 4 && strcmp((char *)room, "abc") == 0);

    void *send = ucp_stream_send_nbx(a.ep, pattern(LARGE, 5), LARGE, &plain);
    for (size_t got = 0; got < LARGE; got += length)
        UNTIL(is_done(ucp_stream_recv_nbx(b.ep, room + got, LARGE - got, &length, &forced)));
    OK(finish(send));
    CHECK(has_pattern(room, LARGE, 5));
}

static void *add(struct window to, uint64_t *old)
{
    ucp_request_param_t param = on_word(forced, old);
    uint64_t one = 1;
    return ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, to.remote, to.rkey, &param);
}

CASE(forced_accesses_write_any_memory_and_read_what_is_mapped)
{
    open_pair();
    struct window windows[] = {expose(calloc(1, 8), 8, 0), expose(NULL, 8, UCP_MEM_MAP_ALLOCATE)};
    for (int i = 0; i < 2; i++) {
        struct window w = windows[i];
        uint64_t value = 40, old = 0;
        void *pointer;
        UNTIL(is_done(ucp_put_nbx(a.ep, &value, 8, w.remote, w.rkey, &forced)));
        value = 0;
        OK(ucp_worker_fence(a.worker));
        UNTIL(is_done(add(w, NULL)));
        UNTIL(is_done(i ? ucp_worker_flush_nbx(a.worker, &forced) : ucp_ep_flush_nbx(a.ep, &forced)));
        CHECK(*(uint64_t *)w.bytes == 41);

        bool is_mapped = ucp_rkey_ptr(w.rkey, w.remote, &pointer) == UCS_OK;
        CHECK(is_done(ucp_get_nbx(a.ep, &value, 8, w.remote, w.rkey, &forced)) == is_mapped);
        CHECK(is_done(add(w, &old)) == is_mapped);
        ucr_signal_t signal = {UCP_ATOMIC_OP_ADD, 1, w.remote, w.rkey};
        CHECK(!is_done(ucr_put_signal_nbx(a.ep, &value, 8, w.remote, w.rkey, &signal, &forced)));
        OK(ucp_ep_flush(a.ep));
        CHECK(value == (is_mapped ? 41 : 0) && old == value);
        CHECK(*(uint64_t *)w.bytes == 41 + is_mapped);
    }
}

CASE(a_forced_flush_or_close_does_not_wait)
{
    open_pair();
    struct window window = expose(calloc(1, LARGE), LARGE, 0);
    void *put = ucp_put_nbx(a.ep, pattern(LARGE, 6), LARGE, window.remote, window.rkey, &plain);
    CHECK(!is_done(ucp_ep_flush_nbx(a.ep, &forced)));
    CHECK(!is_done(ucp_worker_flush_nbx(a.worker, &forced)));
    CHECK(!is_done(ucp_ep_close_nbx(a.ep, &forced)));
    UNTIL(is_done(ucp_ep_close_nbx(a.ep, &forced)));
    CHECK(has_pattern(window.bytes, LARGE, 6));
    OK(finish(put));
}

CASE(a_forced_send_to_a_peer_that_is_gone_fails)
{
    void *send;
    open_pair();
    close_side(&b);
    UNTIL((send = ucp_tag_send_nbx(a.ep, "x", 1, 1, &forced)) != UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE));
    IS(UCS_ERR_UNREACHABLE, UCS_PTR_STATUS(send));
    CHECK(logged("ERROR") == 1);
}
