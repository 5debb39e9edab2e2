/* Runs the exchange in docs/gpu.md on the stand-in driver, with a worker as its own neighbour. */
#include <assert.h>
#include <string.h>
#include <ucr.h>

#include "../gpu/driver_calls.h"

/* Copies on the stream stand for the kernels. */
#define produce(edge) MUST(cuMemcpyAsync((Address)edge, input, size, stream))
#define consume(halo) MUST(cuMemcpyAsync(output, (Address)halo, size, stream))
#define cudaFreeAsync(edge, stream) MUST(cuMemFreeAsync((Address)edge, stream))

int main(void)
{
    const size_t size = MIB;
    Stream stream;
    Address input, output;
    void *edge, *halo;
    enter_primary(0);
    MUST(cuStreamCreate(&stream, NON_BLOCKING));
    MUST(cuMemAllocHost(&input, size));
    MUST(cuMemAllocHost(&output, size));
    MUST(cuMemAllocAsync((Address *)&edge, size, stream));
    MUST(cuMemAllocAsync((Address *)&halo, size, stream));
    memset((void *)input, 7, size);

    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h neighbour;
    ucp_address_t *address;
    ucp_request_param_t param = {0};
    MUST(ucp_init(&(ucp_params_t){0}, NULL, &context));
    MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    MUST(ucp_worker_get_address(worker, &address, &(size_t){0}));
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    MUST(ucp_ep_create(worker, &to, &neighbour));

#include "gpu-1.c"

    MUST(cuStreamSynchronize(stream));
    assert(memcmp((void *)input, (void *)output, size) == 0);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}
