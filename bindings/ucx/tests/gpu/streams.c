/* GPU memory and stream order through the C interface. */
#include "../harness.h"

#include <dlfcn.h>
#include <ucr.h>

/* Every argument of these driver calls is an integer or a pointer. */
#define DRIVER(name, ...) CHECK(((int (*)())find(#name))(__VA_ARGS__) == 0)

enum { NON_BLOCKING = 1 };

static void *find(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *call = driver ? dlsym(driver, name) : NULL;
    CHECK(call);
    return call;
}

static void open_gpu(void)
{
    void *context;
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
    DRIVER(cuCtxSetCurrent, context);
    open_pair();
}

static void *new_stream(void)
{
    void *stream;
    DRIVER(cuStreamCreate, &stream, NON_BLOCKING);
    return stream;
}

static void *new_buffer(void)
{
    void *buffer;
    DRIVER(cuMemAlloc_v2, &buffer, (size_t)LARGE);
    DRIVER(cuMemsetD8_v2, buffer, 0, (size_t)LARGE);
    DRIVER(cuCtxSynchronize);
    return buffer;
}

static bool is_filled_with(void *buffer, int value)
{
    static unsigned char bytes[LARGE];
    DRIVER(cuMemcpyDtoH_v2, bytes, buffer, (size_t)LARGE);
    return bytes[0] == value && memcmp(bytes, bytes + 1, LARGE - 1) == 0;
}

CASE(a_transfer_takes_its_place_in_both_streams)
{
    open_gpu();
    void *here = new_stream(), *there = new_stream();
    void *from = new_buffer(), *to = new_buffer(), *copy = new_buffer();
    void *receive = ucr_tag_recv_on_stream(b.worker, to, LARGE, 1, ALL_BITS, there, &plain);
    DRIVER(cuMemcpyDtoDAsync_v2, copy, to, (size_t)LARGE, there);
    DRIVER(cuMemsetD8Async, from, 7, (size_t)LARGE, here);
    void *send = ucr_tag_send_on_stream(a.ep, from, LARGE, 1, here, &plain);
    DRIVER(cuMemsetD8Async, from, 9, (size_t)LARGE, here);
    DRIVER(cuStreamSynchronize, there);
    DRIVER(cuStreamSynchronize, here);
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
        streams[i] = new_stream();
        transfers[i][0] = (ucr_transfer_t){sides[i]->ep, new_buffer(), LARGE, 1, 0, &plain};
        transfers[i][1] = (ucr_transfer_t){NULL, new_buffer(), LARGE, 1, ALL_BITS, &plain};
    }
    for (int i = 0; i < 2; i++) {
        DRIVER(cuMemsetD8Async, transfers[i][0].buffer, 1 + i, (size_t)LARGE, streams[i]);
        OK(ucr_tag_exchange_on_stream(sides[i]->worker, transfers[i], 2, streams[i]));
    }
    for (int i = 0; i < 2; i++)
        DRIVER(cuStreamSynchronize, streams[i]);
    for (int i = 0; i < 2; i++) {
        CHECK(is_filled_with(transfers[i][1].buffer, 2 - i));
        OK(finish(transfers[i][0].request));
        OK(finish(transfers[i][1].request));
    }
}

CASE(cancelling_lets_the_stream_go_on)
{
    open_gpu();
    void *stream = new_stream();
    void *receive = ucr_tag_recv_on_stream(b.worker, new_buffer(), LARGE, 1, 0, stream, &plain);
    ucp_request_cancel(b.worker, receive);
    DRIVER(cuStreamSynchronize, stream);
    IS(UCS_ERR_CANCELED, finish(receive));
}

/* NIXL refuses GPU memory that is reported as the host's. */
CASE(gpu_memory_is_reported_as_such_and_takes_a_put)
{
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    void *packed;
    size_t length;
    open_gpu();
    void *from = new_buffer(), *to = new_buffer();
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = to,
        .length = LARGE,
    };
    OK(ucp_context_query(b.context, &context));
    OK(ucp_mem_map(b.context, &params, &memh));
    OK(ucp_mem_query(memh, &attr));
    CHECK(attr.mem_type == UCS_MEMORY_TYPE_CUDA && context.memory_types & UCS_BIT(attr.mem_type));
    OK(ucp_rkey_pack(b.context, memh, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &rkey));
    DRIVER(cuMemsetD8_v2, from, 5, (size_t)LARGE);
    OK(finish(ucp_put_nbx(a.ep, from, LARGE, (uintptr_t)to, rkey, &plain)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    CHECK(is_filled_with(to, 5));

    ucp_request_param_t word = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                .datatype = ucp_dt_make_contig(8)};
    void *add = ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, from, 1, (uintptr_t)to, rkey, &word);
    IS(UCS_ERR_UNSUPPORTED, finish(add));
    CHECK(logged("must not be in GPU memory") == 1);
}
