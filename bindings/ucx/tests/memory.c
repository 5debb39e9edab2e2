/* Registered memory, remote keys, puts, gets and atomics. `a` reaches into `b`. */
#include "sides.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <ucr.h>

/* The blocking calls progress `a` alone, so the target takes no part. */
CASE(every_kind_of_host_memory_is_reached_while_its_owner_is_away)
{
    static unsigned char data[LARGE];
    unsigned char *room = malloc(LARGE);
    open_pair();
    settle();
    /* OpenSHMEM reserves the place of its heap first. */
    void *place = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct window windows[] = {
        expose(place, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED),
        expose(NULL, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK),
        expose((char *)malloc(LARGE + 3) + 3, LARGE, 0),
        expose(data, LARGE, 0),
    };
    for (int i = 0; i < 4; i++) {
        OK(ucp_put(a.ep, pattern(LARGE, i), LARGE, windows[i].remote, windows[i].rkey));
        OK(ucp_ep_flush(a.ep));
        CHECK(has_pattern(windows[i].bytes, LARGE, i));
        OK(ucp_get(a.ep, room, LARGE - 1, windows[i].remote + 1, windows[i].rkey));
        CHECK(memcmp(room, windows[i].bytes + 1, LARGE - 1) == 0);
        withdraw(windows[i]);
    }
    withdraw(expose(NULL, 0, 0));
    struct window empty = expose(NULL, 0, UCP_MEM_MAP_ALLOCATE);
    CHECK(empty.bytes == NULL);
    withdraw(empty);
}

CASE(allocated_memory_has_a_direct_pointer_over_shared_memory)
{
    void *pointer;
    int order;
    open_pair();
    struct window first = expose(NULL, 4096, UCP_MEM_MAP_ALLOCATE), second = expose(malloc(8), 8, 0);
    if (getenv("UCX_TLS") && strstr(getenv("UCX_TLS"), "tcp")) {
        IS(UCS_ERR_UNREACHABLE, ucp_rkey_ptr(first.rkey, first.remote, &pointer));
    } else {
        OK(ucp_rkey_ptr(first.rkey, first.remote + 9, &pointer));
        *(char *)pointer = 'p';
        CHECK(first.bytes[9] == 'p');
    }
    IS(UCS_ERR_UNREACHABLE, ucp_rkey_ptr(second.rkey, second.remote, &pointer));

    ucp_rkey_compare_params_t params = {0};
    OK(ucp_rkey_compare(a.worker, first.rkey, first.rkey, &params, &order));
    CHECK(order == 0);
    OK(ucp_rkey_compare(a.worker, first.rkey, second.rkey, &params, &order));
    CHECK(order != 0);
}

CASE(a_flush_covers_freed_and_implicit_operations)
{
    unsigned char *data = pattern(2 * LARGE, 5), *room = calloc(1, LARGE);
    open_pair();
    struct window window = expose(calloc(2, LARGE), 2 * LARGE, 0);
    CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(a.ep, data, LARGE, window.remote, window.rkey)));
    void *put = ucp_put_nbx(a.ep, data + LARGE, LARGE, window.remote + LARGE, window.rkey, &plain);
    if (UCS_PTR_IS_PTR(put))
        ucp_request_free(put);
    OK(finish(ucp_worker_flush_nbx(a.worker, &plain)));
    CHECK(has_pattern(window.bytes, 2 * LARGE, 5));
    CHECK(!UCS_STATUS_IS_ERR(ucp_get_nbi(a.ep, room, LARGE, window.remote, window.rkey)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    CHECK(has_pattern(room, LARGE, 5));
}

static uint64_t fetch(struct window window, ucp_atomic_op_t op, uint64_t value, uint64_t reply)
{
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8),
        .reply_buffer = &reply,
    };
    void *request = ucp_atomic_op_nbx(a.ep, op, &value, 1, window.remote, window.rkey, &param);
    value = ALL_BITS;
    OK(finish(request));
    return reply;
}

static void ignore(void *request, ucs_status_t status) {}

CASE(atomics_in_all_three_generations)
{
    open_pair();
    struct window windows[] = {expose(calloc(2, 8), 16, 0), expose(NULL, 16, UCP_MEM_MAP_ALLOCATE)};
    for (int i = 0; i < 2; i++) {
        struct window w = windows[i];
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                     .datatype = ucp_dt_make_contig(8)};
        for (uint64_t value = 1; value <= 100; value++)
            CHECK(!ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &value, 1, w.remote, w.rkey, &param));
        OK(ucp_worker_fence(a.worker));
        CHECK(fetch(w, UCP_ATOMIC_OP_SWAP, 12, 0) == 5050);
        CHECK(fetch(w, UCP_ATOMIC_OP_CSWAP, 11, 99) == 12);
        CHECK(fetch(w, UCP_ATOMIC_OP_CSWAP, 12, 14) == 12);
        CHECK(fetch(w, UCP_ATOMIC_OP_AND, 7, 0) == 14);
        CHECK(fetch(w, UCP_ATOMIC_OP_OR, 3, 0) == 6);
        CHECK(fetch(w, UCP_ATOMIC_OP_XOR, 5, 0) == 7);
        CHECK(fetch(w, UCP_ATOMIC_OP_ADD, 0, 0) == 2);

        uint64_t half = w.remote + 8;
        uint32_t reply[2] = {0, 77};
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_ADD, 14, 4, half, w.rkey));
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_AND, 7, 4, half, w.rkey));
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_OR, 3, 4, half, w.rkey));
        OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_XOR, 5, 4, half, w.rkey));
        /* FADD, SWAP, CSWAP (to 14), FAND, FOR, FXOR */
        uint32_t values[] = {3, 12, 12, 7, 3, 5}, before[] = {2, 5, 12, 14, 6, 7};
        for (int op = 0; op < UCP_ATOMIC_FETCH_OP_LAST; op++) {
            reply[0] = 14;
            OK(finish(ucp_atomic_fetch_nb(a.ep, op, values[op], reply, 4, half, w.rkey, ignore)));
            CHECK(reply[0] == before[op] && reply[1] == 77);
        }

        uint64_t old;
        OK(ucp_atomic_add32(a.ep, 1, half, w.rkey));
        OK(ucp_atomic_cswap32(a.ep, 3, 8, half, w.rkey, reply));
        OK(ucp_atomic_fadd32(a.ep, 1, half, w.rkey, reply));
        OK(ucp_atomic_swap32(a.ep, 0, half, w.rkey, reply));
        OK(ucp_atomic_add64(a.ep, 1, w.remote, w.rkey));
        OK(ucp_atomic_cswap64(a.ep, 3, 1ull << 40, w.remote, w.rkey, &old));
        OK(ucp_atomic_fadd64(a.ep, 1, w.remote, w.rkey, &old));
        OK(ucp_atomic_swap64(a.ep, 0, w.remote, w.rkey, &old));
        CHECK(reply[0] == 9 && reply[1] == 77 && old == (1ull << 40) + 1);
    }
}

CASE(bad_keys_ranges_and_operands_are_refused)
{
    unsigned char *bytes = calloc(1, 16);
    ucp_rkey_h rkey;
    open_pair();
    struct window window = expose(bytes, 8, 0);
    IS(UCS_ERR_OUT_OF_RANGE, ucp_put(a.ep, "too long", 9, window.remote, window.rkey));
    OK(ucp_ep_flush(a.ep));
    CHECK(bytes[0] == 0 && logged("ERROR") == 1);
    IS(UCS_ERR_INVALID_PARAM, ucp_atomic_post(a.ep, 0, 1, 2, window.remote, window.rkey));
    OK(ucp_ep_rkey_unpack(a.ep, pattern(1024, 0), &rkey));
    IS(UCS_ERR_INVALID_ADDR, ucp_put(a.ep, "x", 1, window.remote, rkey));
    CHECK(logged("ERROR") == 3 && logged("not a UCR remote key") == 1);
}

CASE(a_range_that_wraps_is_not_mapped)
{
    ucp_mem_h memh;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = &memh,
        .length = SIZE_MAX,
    };
    open_side(&b);
    IS(UCS_ERR_INVALID_PARAM, ucp_mem_map(b.context, &params, &memh));
    params.address = (void *)-4096;
    params.length = 8192;
    IS(UCS_ERR_INVALID_PARAM, ucp_mem_map(b.context, &params, &memh));
    CHECK(logged("address space") == 2);
    params.flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED;
    IS(UCS_ERR_INVALID_PARAM, ucp_mem_map(b.context, &params, &memh));
}

CASE(a_target_that_sees_the_signal_sees_the_data)
{
    open_pair();
    struct window data = expose(malloc(LARGE), LARGE, 0), word = expose(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    for (int round = 1; round <= 10; round++) {
        ucr_signal_t signal = {UCP_ATOMIC_OP_SWAP, round, word.remote, word.rkey};
        unsigned char *bytes = pattern(LARGE, round);
        void *put = ucr_put_signal_nbx(a.ep, bytes, LARGE, data.remote, data.rkey, &signal, &plain);
        UNTIL(atomic_load((_Atomic uint64_t *)word.bytes) == round);
        CHECK(has_pattern(data.bytes, LARGE, round));
        OK(finish(put));
        free(bytes);
    }
}

/* A put or a get of pages that lie backwards in two windows, in runs of three. */
static ucs_status_t move_list(int is_put, unsigned char *bytes, struct window *windows, size_t page, size_t shortfall)
{
    enum { COUNT = 60 };
    void *buffers[COUNT];
    size_t lengths[COUNT], remote_lengths[COUNT];
    uint64_t addresses[COUNT];
    ucp_rkey_h rkeys[COUNT];
    for (int i = 0; i < COUNT; i++) {
        buffers[i] = bytes + i * page;
        lengths[i] = remote_lengths[i] = page;
        addresses[i] = windows[i / 3 % 2].remote + (COUNT - 1 - i) * page;
        rkeys[i] = windows[i / 3 % 2].rkey;
    }
    remote_lengths[7] -= shortfall;
    ucp_dt_local_sgl_t local = {
        .field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
        .buffers = buffers,
        .lengths = lengths,
    };
    ucp_dt_remote_sgl_t remote = {
        .field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                      UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        .remote_addrs = addresses,
        .lengths = remote_lengths,
        .rkeys = rkeys,
    };
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                        UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
        .datatype = UCP_DATATYPE_SGL,
        .remote_datatype = UCP_DATATYPE_SGL,
        .remote = &remote,
        .remote_count = COUNT,
    };
    return finish(is_put ? ucp_put_nbx(a.ep, &local, COUNT, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)
                         : ucp_get_nbx(a.ep, &local, COUNT, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param));
}

CASE(a_scatter_gather_list_spans_several_keys)
{
    open_pair();
    for (size_t page = 5; page < 100000; page *= 20) {
        unsigned char *data = pattern(60 * page, 3), *room = calloc(60, page);
        struct window windows[] = {expose(calloc(60, page), 60 * page, 0),
                                   expose(NULL, 60 * page, UCP_MEM_MAP_ALLOCATE)};
        OK(move_list(1, data, windows, page, 0));
        OK(ucp_ep_flush(a.ep));
        for (int i = 0; i < 60; i++)
            CHECK(memcmp(windows[i / 3 % 2].bytes + (59 - i) * page, data + i * page, page) == 0);
        OK(move_list(0, room, windows, page, 0));
        CHECK(has_pattern(room, 60 * page, 3));
        IS(UCS_ERR_INVALID_PARAM, move_list(1, data, windows, page, 1));
    }
    CHECK(logged("element 7 of the list") == 4);
}
