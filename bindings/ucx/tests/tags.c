/* Tagged messages and datatypes. */
#include "sides.h"

static ucp_request_param_t of_type(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

CASE(truncation_delivers_what_fits_and_reports_the_senders_length)
{
    open_pair();
    for (size_t size = 64; size <= LARGE; size *= 16) {
        struct seen seen = {0};
        unsigned char *room = calloc(1, size);
        ucp_request_param_t param = on_receive(&seen);
        void *receive = ucp_tag_recv_nbx(b.worker, room, size / 2, 0, 0, &param);
        OK(finish(ucp_tag_send_nbx(a.ep, pattern(size, 1), size, 5, &plain)));
        IS(UCS_ERR_MESSAGE_TRUNCATED, finish(receive));
        CHECK(seen.info.sender_tag == 5 && seen.info.length == size);
        CHECK(has_pattern(room, size / 2, 1) && room[size / 2] == 0);
    }
}

CASE(a_removing_probe_keeps_its_message_for_later)
{
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    unsigned char *room = malloc(LARGE);
    open_pair();
    void *send = ucp_tag_send_sync_nbx(a.ep, pattern(LARGE, 2), LARGE, 6, &plain);
    UNTIL(ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
    CHECK(info.sender_tag == 6 && info.length == LARGE);
    IS(UCS_INPROGRESS, ucp_request_check_status(send));
    CHECK((message = ucp_tag_probe_nb(b.worker, 6, ALL_BITS, 1, &info)));
    CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, room, LARGE, message, &plain)));
    OK(finish(send));
    CHECK(has_pattern(room, LARGE, 2));
}

CASE(counts_are_in_elements_and_lists_are_gathered)
{
    unsigned char *data = pattern(24, 3), room[24];
    ucp_dt_iov_t list[] = {{room, 5}, {NULL, 0}, {room + 5, 19}};
    ucp_request_param_t words = of_type(ucp_dt_make_contig(8)), pieces = of_type(ucp_dt_make_iov());
    open_pair();
    OK(finish(ucp_tag_send_nbx(a.ep, data, 3, 1, &words)));
    OK(finish(ucp_tag_recv_nbx(b.worker, list, 3, 1, ALL_BITS, &pieces)));
    CHECK(has_pattern(room, 24, 3));

    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                              UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                              UCP_DATATYPE_ATTR_FIELD_COUNT,
                                .buffer = list,
                                .count = 3};
    OK(ucp_dt_query(ucp_dt_make_iov(), &attr));
    CHECK(attr.packed_size == 24);
    ucp_dt_destroy(ucp_dt_make_contig(8));

    IS(UCS_ERR_INVALID_PARAM, finish(ucp_tag_send_nbx(a.ep, data, SIZE_MAX / 4, 1, &words)));
    CHECK(logged("address space") == 1);
}

/* A generic datatype that inverts each byte, and packs less than it is asked to. */
struct cursor {
    unsigned char *bytes;
    size_t count;
};
static int starts, finishes;
static ucs_status_t unpack_status;

static void *start_unpack(void *context, void *buffer, size_t count)
{
    struct cursor *cursor = malloc(sizeof *cursor);
    CHECK(context == &starts);
    *cursor = (struct cursor){buffer, count};
    starts++;
    return cursor;
}

static void *start_pack(void *context, const void *buffer, size_t count)
{
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((struct cursor *)state)->count;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    struct cursor *cursor = state;
    size_t length = room < cursor->count - offset ? room : cursor->count - offset;
    length = length > 1000 ? 1000 : length;
    for (size_t i = 0; i < length; i++)
        ((unsigned char *)to)[i] = ~cursor->bytes[offset + i];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    for (size_t i = 0; i < length; i++)
        ((struct cursor *)state)->bytes[offset + i] = ~((const unsigned char *)from)[i];
    return unpack_status;
}

static void finish_cursor(void *state)
{
    finishes++;
    free(state);
}

CASE(a_generic_datatype_starts_and_finishes_once_for_every_operation)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_cursor};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, &starts, &datatype));
    memset(&ops, 0, sizeof ops);
    ucp_request_param_t param = of_type(datatype);
    unsigned char *data = pattern(LARGE, 4), *room = malloc(LARGE);
    size_t sizes[] = {0, 8, 5000, LARGE};
    open_pair();
    for (int i = 0; i < 4; i++) {
        void *send = ucp_tag_send_nbx(a.ep, data, sizes[i], 1, &param);
        OK(finish(ucp_tag_recv_nbx(b.worker, room, sizes[i], 1, ALL_BITS, &param)));
        OK(finish(send));
        CHECK(has_pattern(room, sizes[i], 4) && starts == 2 * (i + 1) && finishes == starts);
    }

    void *receive = ucp_tag_recv_nbx(b.worker, room, 8, 1, ALL_BITS, &param);
    ucp_request_cancel(b.worker, receive);
    IS(UCS_ERR_CANCELED, finish(receive));
    CHECK(starts == 9 && finishes == 9);

    /* MPICH tells in this way that a message ends inside an element. */
    unpack_status = UCS_ERR_MESSAGE_TRUNCATED;
    receive = ucp_tag_recv_nbx(b.worker, room, 8, 1, ALL_BITS, &param);
    ucp_dt_destroy(datatype);
    OK(finish(ucp_tag_send_nbx(a.ep, data, 8, 1, &plain)));
    IS(UCS_ERR_MESSAGE_TRUNCATED, finish(receive));
    CHECK(starts == 10 && finishes == 10 && logged("unpack") == 1);
}

CASE(what_was_sent_outlives_the_sender_and_closing_does_not_stop_receiving)
{
    char text[4];
    open_pair();
    settle();
    OK(finish(ucp_disconnect_nb(b.ep)));
    OK(finish(ucp_tag_send_nbx(a.ep, "bye", 4, 1, &plain)));
    void *closing = ucp_disconnect_nb(a.ep);
    while (UCS_PTR_IS_PTR(closing) && !ucp_request_is_completed(closing))
        ucp_worker_progress(a.worker);
    OK(finish(closing));
    close_side(&a);
    OK(finish(ucp_tag_recv_nbx(b.worker, text, 4, 1, ALL_BITS, &plain)));
    CHECK(strcmp(text, "bye") == 0);
}
