/* Each endpoint has its own counterpart, byte stream and open requests. These cases also run on UCX
 * itself, so they assert only what it does too. */
#include "sides.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { PAIRS = 4, MAX_MESSAGES = 16 };
/* More than any transport takes while the receiver makes no progress. */
#define VERY_LARGE (8 * LARGE)

/* Endpoints to the other side in the order of their making, and what their error handlers saw. */
static struct ends {
    struct side *side, *peer;
    int count;
    ucp_ep_h ep[PAIRS];
    struct seen failure[PAIRS];
} of_a = {&a, &b}, of_b = {&b, &a};

/* UCX closes by force only in the peer-failure mode, which both ends must then have. */
static bool handles_errors;

/* The active messages that have come. Rendezvous data is kept. */
static struct {
    int count;
    ucp_ep_h reply[MAX_MESSAGES];
    void *data[MAX_MESSAGES];
} got;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(got.count < MAX_MESSAGES && param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    got.reply[got.count] = param->reply_ep;
    got.data[got.count++] = data;
    return param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ? UCS_INPROGRESS : UCS_OK;
}

static ucp_request_param_t with_flags(unsigned flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static void open_sides(bool with_error_handlers)
{
    handles_errors = with_error_handlers;
    open_side(&a);
    open_side(&b);
    handle_active(&a, keep, NULL, 0);
    handle_active(&b, keep, NULL, 0);
}

/* The endpoint's user data, and so its error handler's argument, is `failure`. */
static ucp_ep_h create(struct side *side, const void *address, unsigned flags, struct seen *failure)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_USER_DATA,
        .flags = flags,
        .user_data = failure,
    };
    return connect_with(side, address, handles_errors ? failure : NULL, params);
}

static ucp_ep_h add(struct ends *ends)
{
    int index = ends->count++;
    CHECK(index < PAIRS);
    return ends->ep[index] = create(ends->side, address_of(ends->peer), 0, &ends->failure[index]);
}

/* Makes an endpoint of `a` or of `b` for each letter. */
static void make(const char *order)
{
    for (; *order; order++)
        add(*order == 'a' ? &of_a : &of_b);
}

static ucp_ep_h to_itself(struct side *side, unsigned flags)
{
    return create(side, address_of(side), flags, NULL);
}

static void close_ep(ucp_ep_h ep, unsigned flags)
{
    ucp_request_param_t param = with_flags(flags);
    OK(finish(ucp_ep_close_nbx(ep, &param)));
}

static void *write_stream(ucp_ep_h ep, size_t length, int seed)
{
    return ucp_stream_send_nbx(ep, pattern(length, seed), length, &plain);
}

static void *start_read(ucp_ep_h ep, void *room, size_t length)
{
    size_t received;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    return ucp_stream_recv_nbx(ep, room, length, &received, &all);
}

static void read_stream(ucp_ep_h ep, size_t length, int seed)
{
    void *room = calloc(1, length);
    OK(finish(start_read(ep, room, length)));
    CHECK(has_pattern(room, length, seed));
    free(room);
}

static bool is_open(void *request)
{
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

/* Returns the one endpoint that has bytes to read. */
static ucp_stream_poll_ep_t poll_one(struct side *side)
{
    ucp_stream_poll_ep_t ready[PAIRS];
    ssize_t count;
    UNTIL((count = ucp_stream_worker_poll(side->worker, ready, PAIRS, 0)) != 0);
    CHECK(count == 1);
    return ready[0];
}

/* Bytes written to `from` show up at `to`, an endpoint of `side`, and nowhere else. */
static void leads_to(ucp_ep_h from, struct side *side, ucp_ep_h to)
{
    static int seed = 100;
    void *send = write_stream(from, 8, ++seed);
    CHECK(poll_one(side).ep == to);
    read_stream(to, 8, seed);
    OK(finish(send));
}

static void are_paired(int index)
{
    leads_to(of_a.ep[index], &b, of_b.ep[index]);
    leads_to(of_b.ep[index], &a, of_a.ep[index]);
}

static void *send_active(ucp_ep_h ep, const void *data, size_t length, unsigned flags)
{
    ucp_request_param_t param = with_flags(flags | UCP_AM_SEND_FLAG_REPLY);
    return ucp_am_send_nbx(ep, 1, NULL, 0, data, length, &param);
}

/* Sends an active message, and returns the `reply_ep` that it came with. */
static ucp_ep_h reply_ep_for(ucp_ep_h ep)
{
    int index = got.count;
    OK(finish(send_active(ep, NULL, 0, 0)));
    UNTIL(got.count > index);
    return got.reply[index];
}

/* Streams */

CASE(two_endpoints_to_one_worker_have_separate_streams)
{
    size_t sizes[] = {1, 8, 5000, 100000, LARGE};
    open_sides(false);
    make("aabb");
    for (int i = 0; i < LENGTH(sizes); i++) {
        void *sends[] = {
            write_stream(of_a.ep[1], sizes[i], 1), write_stream(of_a.ep[0], sizes[i], 2),
            write_stream(of_a.ep[0], 8, 3),        write_stream(of_a.ep[1], 8, 4),
            write_stream(of_b.ep[0], sizes[i], 5), write_stream(of_b.ep[1], sizes[i], 6),
        };
        /* What one endpoint leaves unread does not hold up the other. */
        read_stream(of_b.ep[0], sizes[i], 2);
        read_stream(of_b.ep[0], 8, 3);
        read_stream(of_b.ep[1], sizes[i], 1);
        read_stream(of_b.ep[1], 8, 4);
        read_stream(of_a.ep[1], sizes[i], 6);
        read_stream(of_a.ep[0], sizes[i], 5);
        for (int send = 0; send < LENGTH(sends); send++)
            OK(finish(sends[send]));
    }
}

CASE(an_open_stream_receive_takes_only_its_own_endpoints_bytes)
{
    unsigned char *rooms[] = {malloc(LARGE), malloc(LARGE)};
    open_sides(false);
    make("abab");
    for (size_t size = 1; size <= LARGE; size *= 2048) {
        void *first = start_read(of_b.ep[0], rooms[0], size);
        void *second = start_read(of_b.ep[1], rooms[1], size);
        OK(finish(write_stream(of_a.ep[1], size, 1)));
        UNTIL(!is_open(first) || !is_open(second));
        CHECK(is_open(first));
        OK(finish(second));
        OK(finish(write_stream(of_a.ep[0], size, 2)));
        OK(finish(first));
        CHECK(has_pattern(rooms[0], size, 2) && has_pattern(rooms[1], size, 1));
    }
}

CASE(polling_names_the_endpoints_that_have_bytes_with_their_user_data)
{
    ucp_stream_poll_ep_t ready[PAIRS];
    size_t length;
    open_sides(false);
    make("aaabbb");
    for (int i = 0; i < 3; i += 2) {
        OK(finish(write_stream(of_a.ep[i], 8, i)));
        reply_ep_for(of_a.ep[i]);
    }
    CHECK(ucp_stream_worker_poll(b.worker, ready, PAIRS, 0) == 2 && ready[0].ep != ready[1].ep);
    for (int i = 0; i < 2; i++) {
        int index = ready[i].ep == of_b.ep[0] ? 0 : 2;
        CHECK(ready[i].ep == of_b.ep[index] && ready[i].user_data == &of_b.failure[index]);
        void *piece = ucp_stream_recv_data_nb(ready[i].ep, &length);
        CHECK(UCS_PTR_IS_PTR(piece) && length == 8 && has_pattern(piece, 8, index));
        ucp_stream_data_release(ready[i].ep, piece);
    }
    CHECK(ucp_stream_recv_data_nb(of_b.ep[1], &length) == NULL);
    CHECK(ucp_stream_worker_poll(b.worker, ready, PAIRS, 0) == 0);

    void *send = write_stream(of_a.ep[1], LARGE, 1);
    CHECK(poll_one(&b).ep == of_b.ep[1]);
    read_stream(of_b.ep[1], LARGE, 1);
    OK(finish(send));
}

/* Pairing */

static void start_over(void)
{
    close_side(&a);
    close_side(&b);
    of_a.count = of_b.count = got.count = 0;
}

CASE(endpoints_pair_in_the_order_of_their_making_and_not_of_their_use)
{
    const char *orders[] = {"aaabbb", "bbbaaa", "ababab", "abbaab", "baaabb"};
    for (int i = 0; i < LENGTH(orders); i++) {
        open_sides(false);
        make(orders[i]);
        for (int index = 2; index >= 0; index--)
            are_paired(index);
        start_over();
    }
}

CASE(endpoints_pair_when_both_sides_write_before_either_progresses)
{
    void *sends[6];
    open_sides(false);
    make("aaabbb");
    for (int i = 0; i < 3; i++) {
        sends[i] = write_stream(of_a.ep[i], 8, i);
        sends[3 + i] = write_stream(of_b.ep[2 - i], 8, 12 - i);
    }
    for (int i = 0; i < 3; i++) {
        read_stream(of_b.ep[i], 8, i);
        read_stream(of_a.ep[i], 8, 10 + i);
    }
    for (int i = 0; i < 6; i++)
        OK(finish(sends[i]));
}

CASE(endpoints_to_other_workers_do_not_count_in_the_order)
{
    struct side third;
    open_sides(false);
    open_side(&third);
    create(&a, address_of(&third), 0, NULL);
    make("ab");
    to_itself(&b, 0);
    to_itself(&b, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    make("ab");
    are_paired(1);
    are_paired(0);
    start_over();
    close_side(&third);
}

CASE(bytes_wait_for_an_endpoint_that_is_not_yet_made)
{
    ucp_stream_poll_ep_t ready;
    open_sides(false);
    make("aaa");
    OK(finish(write_stream(of_a.ep[2], 8, 1)));
    void *send = write_stream(of_a.ep[2], LARGE, 2);
    OK(finish(write_stream(of_a.ep[1], 8, 3)));
    for (int i = 1; i < 3; i++) {
        OK(finish(ucp_tag_send_nbx(of_a.ep[i], NULL, 0, 1, &plain)));
        OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, ALL_BITS, &plain)));
    }
    CHECK(ucp_stream_worker_poll(b.worker, &ready, 1, 0) == 0);
    make("b");
    CHECK(ucp_stream_worker_poll(b.worker, &ready, 1, 0) == 0);
    make("b");
    ready = poll_one(&b);
    CHECK(ready.ep == of_b.ep[1] && ready.user_data == &of_b.failure[1]);
    read_stream(of_b.ep[1], 8, 3);
    read_stream(add(&of_b), 8, 1);
    read_stream(of_b.ep[2], LARGE, 2);
    OK(finish(send));
    for (int index = 0; index < 3; index++)
        are_paired(index);
}

/* Each pair is the only one, and is closed with bytes unread. */
static void pair_again_and_again(unsigned close_flags)
{
    open_sides(close_flags != 0);
    for (int index = 0; index < PAIRS; index++) {
        make(index % 2 ? "ba" : "ab");
        are_paired(index);
        OK(finish(write_stream(of_a.ep[index], 8, 1)));
        reply_ep_for(of_a.ep[index]);
        close_ep(of_a.ep[index], close_flags);
        close_ep(of_b.ep[index], close_flags);
    }
}

CASE(a_new_pair_starts_afresh_after_a_close)
{
    pair_again_and_again(0);
}

CASE(a_new_pair_starts_afresh_after_a_forced_close)
{
    pair_again_and_again(UCP_EP_CLOSE_FLAG_FORCE);
}

CASE(a_closed_endpoint_keeps_its_place_in_the_order)
{
    open_sides(false);
    close_ep(add(&of_a), 0);
    OK(finish(write_stream(add(&of_a), 8, 1)));
    close_ep(of_a.ep[1], 0);
    make("abbb");
    read_stream(of_b.ep[1], 8, 1);
    are_paired(2);
}

/* Closing */

static void open_two_pairs(bool with_error_handlers)
{
    open_sides(with_error_handlers);
    make("aabb");
    are_paired(0);
    are_paired(1);
}

/* The second pair works. Neither its error handlers nor the closed endpoint's have run. */
static void sibling_is_unharmed(void)
{
    are_paired(1);
    CHECK(of_a.failure[0].calls + of_a.failure[1].calls + of_b.failure[1].calls == 0);
}

static void close_beside_open_receives(unsigned close_flags)
{
    unsigned char rooms[3][8];
    open_two_pairs(close_flags != 0);
    void *own[] = {start_read(of_a.ep[0], rooms[0], 8), start_read(of_a.ep[0], rooms[1], 8)};
    void *other = start_read(of_a.ep[1], rooms[2], 8);
    void *tagged = ucp_tag_recv_nbx(a.worker, NULL, 0, 1, ALL_BITS, &plain);
    close_ep(of_a.ep[0], close_flags);
    IS(UCS_ERR_CANCELED, finish(own[0]));
    IS(UCS_ERR_CANCELED, finish(own[1]));
    CHECK(is_open(other) && is_open(tagged));
    OK(finish(write_stream(of_b.ep[1], 8, 1)));
    OK(finish(other));
    CHECK(has_pattern(rooms[2], 8, 1));
    OK(finish(ucp_tag_send_nbx(of_b.ep[1], NULL, 0, 1, &plain)));
    OK(finish(tagged));
    sibling_is_unharmed();
}

CASE(a_close_ends_its_own_stream_receives_and_no_others)
{
    close_beside_open_receives(0);
}

CASE(a_forced_close_ends_its_own_stream_receives_and_no_others)
{
    close_beside_open_receives(UCP_EP_CLOSE_FLAG_FORCE);
}

CASE(a_close_delivers_what_was_written_before_it)
{
    unsigned char *room = malloc(LARGE);
    open_two_pairs(false);
    void *receive = start_read(of_b.ep[0], room, LARGE);
    void *sends[] = {write_stream(of_a.ep[0], LARGE, 1), write_stream(of_a.ep[0], 8, 2)};
    close_ep(of_a.ep[0], 0);
    OK(finish(sends[0]));
    OK(finish(sends[1]));
    OK(finish(receive));
    CHECK(has_pattern(room, LARGE, 1));
    read_stream(of_b.ep[0], 8, 2);
    sibling_is_unharmed();
}

CASE(bytes_for_a_closed_endpoint_do_not_reach_its_sibling)
{
    open_two_pairs(false);
    OK(finish(write_stream(of_b.ep[0], 8, 1)));
    reply_ep_for(of_b.ep[0]);
    /* Some have arrived, and some are on their way. */
    void *send = write_stream(of_b.ep[0], 8, 2);
    close_ep(of_a.ep[0], 0);
    finish(send);
    sibling_is_unharmed();
}

/* Closes `a`'s first endpoint by force, which ends `send`. The caller may then reuse the buffer. */
static void cut_off(void *send, void *buffer, size_t length)
{
    CHECK(is_open(send));
    close_ep(of_a.ep[0], UCP_EP_CLOSE_FLAG_FORCE);
    IS(UCS_ERR_CANCELED, finish(send));
    memset(buffer, 0, length);
}

/* A receive of what was cut off may stay open until `b` closes its end too. */
static void give_up(void)
{
    sibling_is_unharmed();
    close_ep(of_b.ep[0], UCP_EP_CLOSE_FLAG_FORCE);
}

/* The receive may fail, or find no message, but succeeds only with the bytes that were sent. */
static void is_not_misled(void *receive, const void *room, const void *sent, size_t length)
{
    if (is_open(receive))
        ucp_request_cancel(b.worker, receive);
    CHECK(finish(receive) != UCS_OK || memcmp(room, sent, length) == 0);
    CHECK(logged("") == logged("the sender's endpoint was closed by force"));
}

CASE(a_forced_close_ends_its_own_tagged_sends_and_no_others)
{
    unsigned char *bytes = pattern(LARGE, 1), *room = malloc(LARGE), small[8];
    open_two_pairs(true);
    void *before = ucp_tag_send_nbx(of_a.ep[1], pattern(LARGE, 2), LARGE, 2, &plain);
    void *own = ucp_tag_send_nbx(of_a.ep[0], bytes, LARGE, 1, &plain);
    void *synchronous = ucp_tag_send_sync_nbx(of_a.ep[0], pattern(8, 4), 8, 4, &plain);
    void *after = ucp_tag_send_nbx(of_a.ep[1], pattern(LARGE, 3), LARGE, 3, &plain);
    reply_ep_for(of_a.ep[0]);
    cut_off(own, bytes, LARGE);
    IS(UCS_ERR_CANCELED, finish(synchronous));
    CHECK(is_open(before) && is_open(after));
    for (int tag = 2; tag <= 3; tag++) {
        OK(finish(ucp_tag_recv_nbx(b.worker, room, LARGE, tag, ALL_BITS, &plain)));
        CHECK(has_pattern(room, LARGE, tag));
    }
    OK(finish(before));
    OK(finish(after));
    void *receive = ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &plain);
    void *short_receive = ucp_tag_recv_nbx(b.worker, small, 8, 4, ALL_BITS, &plain);
    give_up();
    is_not_misled(receive, room, pattern(LARGE, 1), LARGE);
    is_not_misled(short_receive, small, pattern(8, 4), 8);
}

CASE(a_forced_close_ends_its_own_active_messages_and_no_others)
{
    unsigned char *bytes = pattern(LARGE, 1), *room = malloc(LARGE);
    open_two_pairs(true);
    void *own = send_active(of_a.ep[0], bytes, LARGE, UCP_AM_SEND_FLAG_RNDV);
    UNTIL(got.count == 1);
    void *other = send_active(of_a.ep[1], pattern(LARGE, 2), LARGE, UCP_AM_SEND_FLAG_RNDV);
    UNTIL(got.count == 2);
    cut_off(own, bytes, LARGE);
    CHECK(is_open(other));
    OK(finish(ucp_am_recv_data_nbx(b.worker, got.data[1], room, LARGE, &plain)));
    CHECK(has_pattern(room, LARGE, 2));
    OK(finish(other));
    void *receive = ucp_am_recv_data_nbx(b.worker, got.data[0], room, LARGE, &plain);
    give_up();
    is_not_misled(receive, room, pattern(LARGE, 1), LARGE);
}

CASE(a_forced_close_ends_its_own_stream_sends_and_no_others)
{
    unsigned char *bytes = pattern(VERY_LARGE, 1), *room = malloc(VERY_LARGE);
    open_two_pairs(true);
    void *own = ucp_stream_send_nbx(of_a.ep[0], bytes, VERY_LARGE, &plain);
    void *other = write_stream(of_a.ep[1], LARGE, 2);
    cut_off(own, bytes, VERY_LARGE);
    read_stream(of_b.ep[1], LARGE, 2);
    OK(finish(other));
    void *head = start_read(of_b.ep[0], room, 8);
    void *rest = start_read(of_b.ep[0], room + 8, VERY_LARGE - 8);
    give_up();
    unsigned char *sent = pattern(VERY_LARGE, 1);
    is_not_misled(head, room, sent, 8);
    is_not_misled(rest, room + 8, sent + 8, VERY_LARGE - 8);
}

/* The receive is waiting, and each round closes later in the transfer, or after it. */
static void close_in_mid_transfer(bool tagged)
{
    unsigned char *bytes = malloc(LARGE), *sent = pattern(LARGE, 1), *room = malloc(LARGE);
    unsigned char *others = pattern(LARGE - 1, 2);
    for (int steps = 0; steps < 16; steps += 1 + steps / 2, start_over()) {
        open_two_pairs(true);
        memcpy(bytes, sent, LARGE);
        memset(room, 0, LARGE);
        void *receive = tagged ? ucp_tag_recv_nbx(b.worker, room, LARGE, 1, ALL_BITS, &plain)
                               : start_read(of_b.ep[0], room, LARGE);
        void *own = tagged ? ucp_tag_send_nbx(of_a.ep[0], bytes, LARGE, 1, &plain)
                           : ucp_stream_send_nbx(of_a.ep[0], bytes, LARGE, &plain);
        void *other = ucp_stream_send_nbx(of_a.ep[1], others, LARGE - 1, &plain);
        for (int step = 0; step < steps; step++)
            progress();
        close_ep(of_a.ep[0], UCP_EP_CLOSE_FLAG_FORCE);
        ucs_status_t status = finish(own);
        CHECK(status == UCS_OK || status == UCS_ERR_CANCELED);
        memset(bytes, 0, LARGE);
        read_stream(of_b.ep[1], LARGE - 1, 2);
        OK(finish(other));
        give_up();
        is_not_misled(receive, room, sent, LARGE);
    }
}

CASE(a_forced_close_in_mid_message_spoils_no_data)
{
    close_in_mid_transfer(true);
}

CASE(a_forced_close_in_mid_stream_spoils_no_data)
{
    close_in_mid_transfer(false);
}

/* Loopback */

CASE(a_loopback_endpoint_is_its_own_counterpart)
{
    open_sides(false);
    ucp_ep_h first = to_itself(&a, 0), second = to_itself(&a, 0);
    CHECK(first != second);
    leads_to(second, &a, second);
    leads_to(first, &a, first);
    void *sends[] = {write_stream(second, LARGE, 1), write_stream(first, LARGE, 2)};
    read_stream(first, LARGE, 2);
    read_stream(second, LARGE, 1);
    OK(finish(sends[0]));
    OK(finish(sends[1]));
    CHECK(reply_ep_for(second) == second && reply_ep_for(first) == first);
}

CASE(without_loopback_a_workers_endpoints_to_itself_pair_two_by_two)
{
    ucp_ep_h ep[4];
    open_sides(false);
    for (int i = 0; i < 4; i++)
        ep[i] = to_itself(&a, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    for (int i = 3; i >= 0; i--) {
        leads_to(ep[i], &a, ep[i ^ 1]);
        void *send = write_stream(ep[i], LARGE, i);
        read_stream(ep[i ^ 1], LARGE, i);
        OK(finish(send));
        CHECK(reply_ep_for(ep[i]) == ep[i ^ 1]);
    }
}

CASE(without_loopback_traffic_waits_for_the_second_endpoint)
{
    open_sides(false);
    ucp_ep_h first = to_itself(&a, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    OK(finish(write_stream(first, 8, 1)));
    ucp_ep_h reply = reply_ep_for(first);
    CHECK(reply != first && reply == to_itself(&a, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK));
    read_stream(reply, 8, 1);
    leads_to(reply, &a, first);
}

/* Replies */

CASE(a_reply_ep_is_the_counterpart_of_the_endpoint_that_sent)
{
    open_sides(false);
    make("aaabbb");
    for (int index = 2; index >= 0; index--) {
        CHECK(reply_ep_for(of_a.ep[index]) == of_b.ep[index]);
        CHECK(reply_ep_for(of_b.ep[index]) == of_a.ep[index]);
    }
    got.count = 0;
    void *send = send_active(of_a.ep[1], pattern(LARGE, 1), LARGE, UCP_AM_SEND_FLAG_RNDV);
    UNTIL(got.count == 1);
    CHECK(got.reply[0] == of_b.ep[1]);
    ucp_am_data_release(b.worker, got.data[0]);
    OK(finish(send));
}

CASE(an_early_reply_ep_is_the_handle_that_is_made_later)
{
    for (int with_error_handlers = 0; with_error_handlers < 2; with_error_handlers++) {
        open_sides(with_error_handlers);
        make("aaa");
        ucp_ep_h third = reply_ep_for(of_a.ep[2]), first = reply_ep_for(of_a.ep[0]);
        CHECK(first != third && reply_ep_for(of_a.ep[2]) == third);
        CHECK(reply_ep_for(third) == of_a.ep[2]);
        make("bbb");
        CHECK(of_b.ep[0] == first && of_b.ep[2] == third);
        for (int index = 0; index < 3; index++) {
            CHECK(reply_ep_for(of_a.ep[index]) == of_b.ep[index]);
            OK(finish(write_stream(of_a.ep[index], 8, index)));
            CHECK(poll_one(&b).user_data == &of_b.failure[index]);
            read_stream(of_b.ep[index], 8, index);
        }
        start_over();
    }
}

/* Sends `side`'s address over the socket, and returns the one that comes back. */
static void *swap_addresses(int socket, struct side *side)
{
    void *address = address_of(side);
    CHECK(write(socket, address, ADDRESS_ROOM) == ADDRESS_ROOM);
    CHECK(recv(socket, address, ADDRESS_ROOM, MSG_WAITALL) == ADDRESS_ROOM);
    return address;
}

/* Over shared memory, UCX notices only the end of a process. */
CASE(an_early_reply_ep_takes_the_error_handler_that_is_given_later)
{
    int sockets[2];
    struct seen failure = {0};
    handles_errors = true;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    pid_t peer = start_child();
    if (peer == 0) {
        open_side(&a);
        handle_active(&a, keep, NULL, 0);
        a.ep = create(&a, swap_addresses(sockets[0], &a), 0, &failure);
        OK(finish(send_active(a.ep, NULL, 0, 0)));
        UNTIL(got.count == 1);
        raise(SIGKILL);
    }
    open_side(&b);
    handle_active(&b, keep, NULL, 0);
    void *address = swap_addresses(sockets[1], &b);
    UNTIL(got.count == 1);
    CHECK(create(&b, address, 0, &failure) == got.reply[0] && failure.calls == 0);
    finish(send_active(got.reply[0], NULL, 0, 0));
    UNTIL(waitpid(peer, NULL, WNOHANG) == peer);
    UNTIL(failure.calls);
    close_ep(got.reply[0], UCP_EP_CLOSE_FLAG_FORCE);
    CHECK(failure.calls == 1 && UCS_STATUS_IS_ERR(failure.status));
}

/* ucxx's blocking mode, which is Dask's, arms once and then progresses while the descriptor is readable. */
CASE(a_descriptor_that_was_armed_once_tells_of_every_message)
{
    struct pollfd wake = {.events = POLLIN};
    void *receives[MAX_MESSAGES];
    /* That thread would hide a missed message, after a delay. */
    setenv("UCR_SERVICE_THREAD", "n", 1);
    open_pair();
    settle();
    OK(ucp_worker_get_efd(b.worker, &wake.fd));
    for (int tag = 0; tag < MAX_MESSAGES; tag++)
        receives[tag] = ucp_tag_recv_nbx(b.worker, NULL, 0, tag, ALL_BITS, &plain);
    while (ucp_worker_arm(b.worker) == UCS_ERR_BUSY)
        progress();
    for (int tag = 0; tag < MAX_MESSAGES; tag++) {
        void *send = ucp_tag_send_nbx(a.ep, NULL, 0, tag, &plain);
        while (ucp_request_check_status(receives[tag]) == UCS_INPROGRESS) {
            ucp_worker_progress(a.worker);
            if (poll(&wake, 1, 1) == 1)
                ucp_worker_progress(b.worker);
        }
        OK(finish(send));
        ucp_request_free(receives[tag]);
        /* Enough rounds to take whatever else is keeping the descriptor readable. */
        for (int round = 0; round < 2000; round++)
            ucp_worker_progress(b.worker);
    }
}
