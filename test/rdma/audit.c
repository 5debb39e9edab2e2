/* An LD_AUDIT library that counts send-queue work requests and registrations, in the same way for a
 * program that links to libibverbs and for one that looks its calls up. */
#define _GNU_SOURCE
#include "tally.h"

#include <infiniband/verbs.h>
#include <link.h>
#include <string.h>

static struct tally *tally;
static struct ibv_context_ops provider;
static struct ibv_context *(*open_device)(struct ibv_device *);
static void *(*register_memory[2])(void *, void *, size_t, uint64_t, unsigned);

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    for (struct ibv_send_wr *request = first; request; request = request->next)
        tally->work_requests++;
    return provider.post_send(pair, first, bad);
}

static int bind_window(struct ibv_qp *pair, struct ibv_mw *window, struct ibv_mw_bind *binding)
{
    tally->work_requests++;
    return provider.bind_mw(pair, window, binding);
}

static struct ibv_context *counted_open(struct ibv_device *device)
{
    struct ibv_context *context = open_device(device);
    if (context) {
        provider = context->ops;
        context->ops.post_send = post_send;
        context->ops.bind_mw = bind_window;
    }
    return context;
}

/* ibv_reg_mr's arguments are the first four of ibv_reg_mr_iova2's registers. */
#define COUNTED(index)                                                                             \
    static void *counted_##index(void *domain, void *address, size_t size, uint64_t a, unsigned b) \
    {                                                                                              \
        tally->registrations++;                                                                    \
        return register_memory[index](domain, address, size, a, b);                                \
    }
COUNTED(0)
COUNTED(1)

unsigned la_version(unsigned version)
{
    tally = open_tally();
    return version;
}

/* Only calls into libibverbs from outside it are counted. */
unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie)
{
    return strstr(object->l_name, "/libibverbs.so") ? LA_FLG_BINDTO : LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                       unsigned *flags, const char *name)
{
    void *real = (void *)symbol->st_value;
    if (strcmp(name, "ibv_open_device") == 0)
        return open_device = real, (uintptr_t)counted_open;
    if (strcmp(name, "ibv_reg_mr") == 0)
        return register_memory[0] = real, (uintptr_t)counted_0;
    if (strcmp(name, "ibv_reg_mr_iova2") == 0)
        return register_memory[1] = real, (uintptr_t)counted_1;
    return symbol->st_value;
}
