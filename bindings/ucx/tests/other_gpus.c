/* Memory of AMD's and Intel's GPUs is refused on the short paths too. The runtimes are the mocks of
 * test/other-gpus. */
#include "sides.h"

#include <dlfcn.h>
#include <stdio.h>

static void check_refusals(const char *runtime, const char *complaint)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.so", getenv("MOCK_RUNTIMES"), runtime);
    void *mock = dlopen(path, RTLD_NOW);
    CHECK(mock);
    void *(*allocate)(const char *, size_t) = dlsym(mock, "mock_allocate");
    uint64_t *device = allocate("device", 8), *pinned = allocate("pinned", 8), host = 7;
    open_pair();

    ucp_mem_h memory;
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = device,
        .length = 8,
    };
    IS(UCS_ERR_UNSUPPORTED, ucp_mem_map(b.context, &map, &memory));
    CHECK(logged(complaint) == 1);
    struct window window = expose(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    ucp_rkey_h key = window.rkey;

    /* Host memory works, and leaves each short path open for the device's. */
    uint64_t address = window.remote, *buffers[] = {pinned, device};
    for (int round = 0; round < 400; round++) {
        uint64_t *buffer = buffers[round % 100 == 99];
        ucs_status_t wanted = buffer == device ? UCS_ERR_UNSUPPORTED : UCS_OK;
        ucp_request_param_t add = on_word(plain, NULL), fetch = on_word(plain, buffer);
        IS(wanted, finish(ucp_put_nbx(a.ep, buffer, 8, address, key, &plain)));
        IS(wanted, finish(ucp_get_nbx(a.ep, buffer, 8, address, key, &plain)));
        IS(wanted, finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, buffer, 1, address, key, &add)));
        IS(wanted, finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &host, 1, address, key, &fetch)));

        IS(wanted, finish(ucp_tag_send_nbx(a.ep, buffer, 8, 1, &plain)));
        IS(wanted, finish(ucp_tag_recv_nbx(b.worker, &host, 8, 1, ALL_BITS, &plain)));
        void *receive = ucp_tag_recv_nbx(b.worker, buffer, 8, 2, ALL_BITS, &plain);
        OK(finish(ucp_tag_send_nbx(a.ep, &host, 8, 2, &plain)));
        IS(wanted, finish(receive));
    }
    withdraw(window);
}

CASE(an_amd_gpus_memory_is_refused) { check_refusals("libhsa-runtime64", "memory of an AMD GPU"); }

CASE(an_intel_gpus_memory_is_refused) { check_refusals("libze_loader", "memory of an Intel GPU"); }
