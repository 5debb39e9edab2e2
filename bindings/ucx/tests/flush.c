/* Every failure reaches its request, or else the next flush. NIXL frees its requests and trusts that. */
#include "sides.h"

#include <arpa/inet.h>

static struct window good, stale;
static unsigned char *room;

static ucs_status_t refuse(void *arg, const void *header, size_t header_length, void *data,
                           size_t length, const ucp_am_recv_param_t *param)
{
    return UCS_ERR_OUT_OF_RANGE;
}

/* Only `b` knows that `stale` is gone, so an access to it fails after its call has returned. */
static void open_windows(void)
{
    open_pair();
    handle_active(&b, refuse, NULL, 0);
    room = calloc(1, LARGE);
    good = expose(pattern(LARGE, 1), LARGE, 0);
    stale = expose(calloc(1, LARGE), LARGE, 0);
    OK(ucp_mem_unmap(b.context, stale.memh));
    settle();
    /* The cause is logged as well, in more than one wording. */
    logged("");
}

static void *get(struct window from, size_t length, const ucp_request_param_t *param)
{
    void *request = ucp_get_nbx(a.ep, room, length, from.remote, from.rkey, param);
    CHECK(UCS_PTR_IS_PTR(request));
    return request;
}

enum operation { SHORT_GET, LONG_GET, LONG_PUT, FETCH, SEND, OPERATIONS };

static void *start_failing(enum operation operation, ucp_request_param_t param)
{
    switch (operation) {
    case LONG_PUT:
        return ucp_put_nbx(a.ep, room, LARGE, stale.remote, stale.rkey, &param);
    case FETCH:
        param = on_word(param, room);
        return ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, room, 1, stale.remote, stale.rkey, &param);
    case SEND:
        return ucp_am_send_nbx(a.ep, 1, NULL, 0, room, LARGE, &param);
    default:
        return get(stale, operation == SHORT_GET ? 8 : LARGE, &param);
    }
}

/* Returns once `b` has answered all that `a` has started, and `a` has completed it. */
static void await_answers(void)
{
    settle();
    progress();
    OK(finish(ucp_tag_send_nbx(b.ep, NULL, 0, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(a.worker, NULL, 0, 1, ALL_BITS, &plain)));
    progress();
}

static void *flush(bool whole_worker)
{
    return whole_worker ? ucp_worker_flush_nbx(a.worker, &plain) : ucp_ep_flush_nbx(a.ep, &plain);
}

static void one_flush_fails(bool whole_worker)
{
    IS(UCS_ERR_OUT_OF_RANGE, finish(flush(whole_worker)));
    OK(finish(flush(true)));
}

CASE(a_flush_waits_for_the_failure_of_a_freed_access)
{
    struct seen seen = {0};
    open_windows();
    for (int whole_worker = 0; whole_worker < 2; whole_worker++) {
        for (int operation = 0; operation < SEND; operation++) {
            ucp_request_free(start_failing(operation, on_send(&seen)));
            ucp_request_free(get(good, 8, &plain));
            one_flush_fails(whole_worker);
        }
    }
    CHECK(seen.calls == 0);
}

CASE(a_flush_reports_a_failure_that_came_before_it)
{
    open_windows();
    for (int whole_worker = 0; whole_worker < 2; whole_worker++) {
        for (int operation = 0; operation < OPERATIONS; operation++) {
            ucp_request_free(start_failing(operation, plain));
            await_answers();
            one_flush_fails(whole_worker);
        }
    }
}

/* A progress thread completes the request between NIXL's call and its free. */
CASE(a_flush_reports_a_failure_that_came_before_the_free)
{
    open_windows();
    for (int operation = 0; operation < OPERATIONS; operation++) {
        void *request = start_failing(operation, plain);
        await_answers();
        ucp_request_free(request);
        OK(finish(get(good, 8, &plain)));
        one_flush_fails(false);
    }
}

CASE(a_flush_reports_a_failure_that_came_while_its_owner_was_away)
{
    ucp_tag_recv_info_t info;
    open_windows();
    ucp_request_free(get(stale, 8, &plain));
    /* The message that `b` sends follows its answer to the get. A probe makes no progress. */
    void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 2, &plain);
    while (!ucp_tag_probe_nb(b.worker, 2, ALL_BITS, 0, &info))
        ucp_worker_progress(b.worker);
    ucp_tag_send_nbx(b.ep, NULL, 0, 3, &plain);
    while (!ucp_tag_probe_nb(a.worker, 3, ALL_BITS, 0, &info))
        usleep(1000);
    one_flush_fails(false);
    OK(finish(send));
}

CASE(a_flush_does_not_succeed_over_a_failure_that_nobody_has_read)
{
    open_windows();
    void *request = get(stale, 8, &plain);
    one_flush_fails(false);
    IS(UCS_ERR_OUT_OF_RANGE, finish(request));
    OK(finish(flush(false)));
}

CASE(a_failure_that_was_heard_or_asked_for_spares_the_flush)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_send(&seen);
    open_windows();
    IS(UCS_ERR_OUT_OF_RANGE, finish(get(stale, 8, &plain)));
    IS(UCS_ERR_OUT_OF_RANGE, ucp_get(a.ep, room, 8, stale.remote, stale.rkey));
    ucp_request_release(start_failing(SEND, param));
    void *cancelled = ucp_tag_send_sync_nbx(a.ep, NULL, 0, 9, &plain);
    ucp_request_cancel(a.worker, cancelled);
    ucp_request_free(cancelled);
    await_answers();
    CHECK(seen.calls == 1);
    OK(finish(flush(true)));
}

CASE(a_failure_goes_to_the_flush_that_follows_its_operation)
{
    void *flushes[3];
    open_windows();
    for (int i = 0; i < 3; i++) {
        ucp_request_free(get(i == 1 ? stale : good, 8, &plain));
        flushes[i] = flush(false);
    }
    await_answers();
    for (int i = 2; i >= 0; i--)
        IS(i == 1 ? UCS_ERR_OUT_OF_RANGE : UCS_OK, finish(flushes[i]));

    ucp_request_free(get(stale, 8, &plain));
    await_answers();
    OK(finish(ucp_ep_flush_nbx(connect_to(&a, address_of(&a), NULL), &plain)));
    one_flush_fails(false);
}

CASE(a_slow_flush_of_the_worker_leaves_a_later_failure_to_a_later_flush)
{
    struct sockaddr_in silent = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof silent;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&silent, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (void *)&silent, &length) == 0);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                              .sockaddr = {(void *)&silent, length}};
    ucp_ep_h stuck;
    open_windows();
    OK(ucp_ep_create(a.worker, &params, &stuck));
    ucp_request_free(ucp_tag_send_nbx(stuck, NULL, 0, 1, &plain));
    void *slow = flush(true);
    ucp_request_free(get(stale, 8, &plain));
    await_answers();
    OK(finish(ucp_ep_close_nb(stuck, UCP_EP_CLOSE_MODE_FORCE)));
    IS(UCS_ERR_CANCELED, finish(slow));
    one_flush_fails(false);
}

CASE(a_flush_reports_operations_that_had_no_request)
{
    open_windows();
    for (int whole_worker = 0; whole_worker < 2; whole_worker++) {
        IS(UCS_INPROGRESS, ucp_get_nbi(a.ep, room, 8, stale.remote, stale.rkey));
        one_flush_fails(whole_worker);
        CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(a.ep, room, 8, stale.remote, stale.rkey)));
        await_answers();
        one_flush_fails(whole_worker);
        OK(ucp_atomic_add64(a.ep, 1, stale.remote, stale.rkey));
        one_flush_fails(whole_worker);
    }
}

CASE(a_freed_flush_leaves_its_failure_to_the_next)
{
    open_windows();
    for (int i = 0; i < 4; i++) {
        bool whole_worker = i % 2, is_freed_early = i / 2;
        ucp_request_free(get(stale, 8, &plain));
        void *first = flush(whole_worker);
        if (!is_freed_early)
            await_answers();
        ucp_request_free(first);
        one_flush_fails(false);
    }
}

CASE(a_close_is_the_last_flush)
{
    open_windows();
    ucp_request_free(get(stale, 8, &plain));
    IS(UCS_ERR_OUT_OF_RANGE, finish(ucp_ep_close_nbx(a.ep, &plain)));
    OK(finish(flush(true)));
}

CASE(a_close_follows_a_get_that_ended_before_its_peer_left)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_send(&seen);
    ucp_tag_recv_info_t info;
    open_windows();
    void *request = get(good, 8, &param);
    /* Only `a`'s service thread sees the answer, and then that `b` has gone. */
    void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 2, &plain);
    while (!ucp_tag_probe_nb(b.worker, 2, ALL_BITS, 0, &info))
        ucp_worker_progress(b.worker);
    close_side(&b);
    while (!UCS_PTR_IS_ERR(send)) {
        if (send)
            ucp_request_free(send);
        usleep(10000);
        send = ucp_tag_send_nbx(a.ep, NULL, 0, 2, &plain);
    }
    CHECK(seen.calls == 0);
    OK(finish(ucp_ep_close_nbx(a.ep, &plain)));
    CHECK(seen.calls == 1);
    OK(finish(request));
}

CASE(a_flush_reports_a_freed_send_whose_receiver_has_left)
{
    struct seen failure = {0};
    open_windows();
    connect_to(&a, address_of(&b), &failure);
    ucp_request_free(ucp_tag_send_nbx(a.ep, room, LARGE, 2, &plain));
    settle();
    close_side(&b);
    UNTIL(failure.calls);
    IS(UCS_ERR_CONNECTION_RESET, finish(flush(false)));
}
