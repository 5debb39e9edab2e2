/* Counts send-queue work requests and registrations. Its calls take the place of libibverbs's, both
 * for a library that links to them and for one that looks them up. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <string.h>

#undef ibv_reg_mr

_Atomic long work_requests, registrations;
static struct ibv_context_ops provider;

static void *real(const char *name, const char *version)
{
    return dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), name, version);
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    for (struct ibv_send_wr *request = first; request; request = request->next)
        work_requests++;
    return provider.post_send(pair, first, bad);
}

static int bind_window(struct ibv_qp *pair, struct ibv_mw *window, struct ibv_mw_bind *binding)
{
    work_requests++;
    return provider.bind_mw(pair, window, binding);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    __typeof__(&ibv_open_device) open = real("ibv_open_device", "IBVERBS_1.1");
    struct ibv_context *context = open(device);
    if (context) {
        provider = context->ops;
        context->ops.post_send = post_send;
        context->ops.bind_mw = bind_window;
    }
    return context;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t size, uint64_t iova,
                                unsigned access)
{
    __typeof__(&ibv_reg_mr_iova2) pin = real("ibv_reg_mr_iova2", "IBVERBS_1.8");
    registrations++;
    return pin(domain, address, size, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t size, int access)
{
    return ibv_reg_mr_iova2(domain, address, size, (uintptr_t)address, access);
}

void *dlsym(void *restrict library, const char *restrict name)
{
    if (strcmp(name, "ibv_open_device") == 0)
        return ibv_open_device;
    if (strcmp(name, "ibv_reg_mr") == 0)
        return ibv_reg_mr;
    if (strcmp(name, "ibv_reg_mr_iova2") == 0)
        return ibv_reg_mr_iova2;
    __typeof__(&dlsym) find = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return find(library, name);
}
