/* Stream order through the C interface. */
#include "driver.h"

#include <ucr.h>

CASE(a_transfer_takes_its_place_in_both_streams)
{
    open_gpu();
    void *here = new_stream(NON_BLOCKING), *there = new_stream(NON_BLOCKING);
    void *from = new_buffer(), *to = new_buffer(), *copy = new_buffer();
    void *receive = ucr_tag_recv_on_stream(b.worker, to, LARGE, 1, ALL_BITS, there, &plain);
    MUST(cuMemcpyDtoDAsync((Address)copy, (Address)to, LARGE, there));
    MUST(cuMemsetD8Async((Address)from, 7, LARGE, here));
    void *send = ucr_tag_send_on_stream(a.ep, from, LARGE, 1, here, &plain);
    MUST(cuMemsetD8Async((Address)from, 9, LARGE, here));
    MUST(cuStreamSynchronize(there));
    MUST(cuStreamSynchronize(here));
    CHECK(is_filled_with(copy, 7) && is_filled_with(from, 9));
    OK(finish(send));
    OK(finish(receive));
}

CASE(opposing_exchanges_finish)
{
    struct side *sides[] = {&a, &b};
    ucr_transfer_t transfers[2][2];
    void *streams[2];
    open_gpu();
    for (int i = 0; i < 2; i++) {
        streams[i] = new_stream(NON_BLOCKING);
        transfers[i][0] = (ucr_transfer_t){sides[i]->ep, new_buffer(), LARGE, 1, 0, &plain};
        transfers[i][1] = (ucr_transfer_t){NULL, new_buffer(), LARGE, 1, ALL_BITS, &plain};
    }
    for (int i = 0; i < 2; i++) {
        MUST(cuMemsetD8Async((Address)transfers[i][0].buffer, 1 + i, LARGE, streams[i]));
        OK(ucr_tag_exchange_on_stream(sides[i]->worker, transfers[i], 2, streams[i]));
    }
    for (int i = 0; i < 2; i++)
        MUST(cuStreamSynchronize(streams[i]));
    for (int i = 0; i < 2; i++) {
        CHECK(is_filled_with(transfers[i][1].buffer, 2 - i));
        OK(finish(transfers[i][0].request));
        OK(finish(transfers[i][1].request));
    }
}

CASE(cancelling_lets_the_stream_go_on)
{
    open_gpu();
    void *stream = new_stream(NON_BLOCKING);
    void *receive = ucr_tag_recv_on_stream(b.worker, new_buffer(), LARGE, 1, 0, stream, &plain);
    ucp_request_cancel(b.worker, receive);
    MUST(cuStreamSynchronize(stream));
    IS(UCS_ERR_CANCELED, finish(receive));
}

CASE(gpu_memory_shows_in_a_query_and_is_never_moved_at_once)
{
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
    open_gpu();
    void *buffer = new_buffer();
    void *receive = ucp_tag_recv_nbx(b.worker, buffer, LARGE, 1, ALL_BITS, &plain);
    OK(ucp_request_query(receive, &attr));
    CHECK(attr.mem_type == UCS_MEMORY_TYPE_CUDA);
    OK(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)));
    OK(finish(receive));

    OK(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &plain)));
    settle();
    IS(UCS_ERR_NO_RESOURCE, finish(ucp_tag_recv_nbx(b.worker, buffer, 1, 1, ALL_BITS, &forced)));
    IS(UCS_ERR_NO_RESOURCE, finish(ucp_tag_send_nbx(a.ep, buffer, 1, 1, &forced)));
    OK(finish(ucp_tag_recv_nbx(b.worker, buffer, 1, 1, ALL_BITS, &plain)));
}
