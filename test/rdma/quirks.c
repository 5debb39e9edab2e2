/* Plays what real adapters do and Soft-RoCE does not. It is preloaded, and stands between libibverbs and a library
 * that looks its calls up. A quirk is played from quirks_play on, or from the start if QUIRKS_PLAY names it.
 *
 *   late-writes     what the devices rxe2 and rxe3 write is acknowledged at once, and lands 50 ms later, or before
 *                   anything from that device that PCIe keeps behind it. Both ends must be in this process
 *   no-inline       a queue pair is granted no inline data, whatever it asks for
 *   no-windows      a device claims memory windows, and cannot make one
 *   slow-neighbour  two of three transitions to "ready to receive" time out, and of the address handles for peers
 *   dead-address    no address handle can be made from the IPv4 address
 *   bad-weather     one datagram in a hundred is lost, and those that one poll finds come in reverse. At its exit a
 *                   process fails unless both have happened
 *   misplaced-step  the probe of a connected queue pair is marked as a step of the set-up, as by a faulty peer
 *   dma-bufs        a device takes the stand-in CUDA driver's dma-bufs, with the rights that Linux allows for those */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REAL(name, version) \
    ((__typeof__(&name))dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), #name, "IBVERBS_" version))

/* What the library has asked for, and how often the quirk has shown. */
_Atomic int quirks_shown, quirks_traffic_class, quirks_timeout, quirks_queue_depth,
    quirks_shared_receives, quirks_relaxed_regions;
_Atomic uint64_t quirks_last_read;

static const char *_Atomic playing = "";
static struct ibv_context_ops provider;

/* The name stays valid. */
void quirks_play(const char *name)
{
    playing = name;
    quirks_shown = 0;
}

__attribute__((constructor)) static void start(void) { quirks_play(getenv("QUIRKS_PLAY") ?: ""); }

static bool plays(const char *name) { return strcmp(playing, name) == 0; }

static bool shows(const char *name) { return plays(name) && ++quirks_shown; }

struct write {
    struct write *next;
    void *to;
    size_t size;
    char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct write *oldest, **end = &oldest;

void quirks_land(void)
{
    pthread_mutex_lock(&lock);
    for (struct write *write; (write = oldest); free(write)) {
        memcpy(write->to, write->bytes, write->size);
        oldest = write->next;
    }
    end = &oldest;
    pthread_mutex_unlock(&lock);
}

static void *land_in_time(void *unused)
{
    for (;; usleep(50000))
        quirks_land();
    return unused;
}

static void start_landing(void) { pthread_create(&(pthread_t){0}, NULL, land_in_time, NULL); }

/* Keeps the data, and leaves an empty write to be acknowledged. */
static void hold_back(struct ibv_send_wr *request)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t size = request->sg_list->length;
    struct write *write = malloc(sizeof *write + size);
    *write = (struct write){.to = (void *)request->wr.rdma.remote_addr, .size = size};
    memcpy(write->bytes, (void *)request->sg_list->addr, size);
    request->num_sge = 0;
    request->send_flags &= ~IBV_SEND_INLINE;
    pthread_once(&once, start_landing);
    pthread_mutex_lock(&lock);
    *end = write, end = &write->next;
    pthread_mutex_unlock(&lock);
}

/* By the low bits of a device's number and of a queue pair's. */
static bool takes_datagrams[8][1 << 16];
static _Atomic long datagrams, lost, reordered;

static bool *kind_of(struct ibv_context *context, uint32_t pair)
{
    return &takes_datagrams[context->device->name[3] & 7][pair & 0xffff];
}

/* The receiver drops one that has the wrong key. Multiples of the golden ratio fall into step with no pattern. */
static void lose_some(struct ibv_send_wr *request)
{
    if ((uint32_t)(++datagrams * 0x9e3779b9) < UINT32_MAX / 100)
        request->wr.ud.remote_qkey ^= 1, lost++;
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *entries)
{
    int count = provider.poll_cq(queue, most, entries), found = 0;
    if (count < 2 || !plays("bad-weather"))
        return count;
    struct ibv_wc *places[count];
    for (struct ibv_wc *entry = entries; entry < entries + count; entry++)
        if (!entry->status && entry->opcode == IBV_WC_RECV && *kind_of(queue->context, entry->qp_num))
            places[found++] = entry;
    for (int first = 0, last = found - 1; first < last; first++, last--, reordered += 2) {
        struct ibv_wc kept = *places[first];
        *places[first] = *places[last], *places[last] = kept;
    }
    return count;
}

__attribute__((destructor)) static void report(void)
{
    if (!plays("bad-weather"))
        return;
    fprintf(stderr, "of %ld datagrams, %ld were lost and %ld reordered\n", datagrams, lost, reordered);
    if (!lost || !reordered)
        _exit(1);
}

/* A packet's kind is its byte 21, and a probe is a full one with only the state. */
static void misplace_step(struct ibv_sge *packet)
{
    enum { STATE = 2, STEP = 4 };
    char *kind = (char *)packet->addr + 21;
    if (packet->length >= 256 && *kind == STATE && shows("misplaced-step"))
        *kind = STEP;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    bool is_late = plays("late-writes") && strcmp(pair->context->device->name, "rxe2") >= 0;
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        if (request->send_flags & IBV_SEND_INLINE && plays("no-inline"))
            return *bad = request, ENOMEM;
        if (pair->qp_type == IBV_QPT_UD && plays("bad-weather"))
            lose_some(request);
        if (pair->qp_type == IBV_QPT_RC && request->opcode == IBV_WR_SEND)
            misplace_step(request->sg_list);
        if (request->opcode == IBV_WR_RDMA_READ)
            quirks_last_read = request->wr.rdma.remote_addr;
        if (is_late && request->opcode != IBV_WR_RDMA_WRITE)
            quirks_land();
        else if (is_late && request->num_sge > 0 && shows("late-writes"))
            hold_back(request);
    }
    return provider.post_send(pair, first, bad);
}

static int post_shared(struct ibv_srq *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
    for (struct ibv_recv_wr *request = first; request; request = request->next)
        if ((int)(uint32_t)request->wr_id >= quirks_shared_receives)
            quirks_shared_receives = (uint32_t)request->wr_id + 1;
    return provider.post_srq_recv(queue, first, bad);
}

static struct ibv_mw *make_window(struct ibv_pd *domain, enum ibv_mw_type type)
{
    return shows("no-windows") ? (errno = EOPNOTSUPP, NULL) : provider.alloc_mw(domain, type);
}

static struct ibv_context *open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device, "1.1")(device);
    if (context) {
        provider = context->ops;
        context->ops.post_send = post_send;
        context->ops.poll_cq = poll_cq;
        context->ops.post_srq_recv = post_shared;
        context->ops.alloc_mw = make_window;
    }
    return context;
}

static struct ibv_qp *create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    struct ibv_qp *pair = REAL(ibv_create_qp, "1.1")(domain, wanted);
    if (pair)
        *kind_of(domain->context, pair->qp_num) = wanted->qp_type == IBV_QPT_UD;
    if (shows("no-inline"))
        wanted->cap.max_inline_data = 0;
    return pair;
}

static int modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *state, int fields)
{
    if (fields & IBV_QP_AV) {
        quirks_traffic_class = state->ah_attr.grh.traffic_class;
        static _Thread_local int tries;
        if (shows("slow-neighbour") && ++tries % 3)
            return ETIMEDOUT;
    }
    if (fields & IBV_QP_TIMEOUT)
        quirks_timeout = state->timeout;
    return REAL(ibv_modify_qp, "1.1")(pair, state, fields);
}

static struct ibv_srq *create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted)
{
    quirks_queue_depth = wanted->attr.max_wr;
    return REAL(ibv_create_srq, "1.1")(domain, wanted);
}

static struct ibv_ah *create_ah(struct ibv_pd *domain, struct ibv_ah_attr *route)
{
    if (route->grh.dgid.raw[0] == 0 && shows("dead-address"))
        return errno = EINVAL, NULL;
    static _Thread_local int tries;
    if (route->dlid != 0xc000 && shows("slow-neighbour") && ++tries % 3)
        return errno = ETIMEDOUT, NULL;
    return REAL(ibv_create_ah, "1.1")(domain, route);
}

static struct ibv_mr *reg_mr_iova2(struct ibv_pd *domain, void *address, size_t size, uint64_t iova,
                                   unsigned access)
{
    quirks_relaxed_regions += !!(access & IBV_ACCESS_RELAXED_ORDERING);
    return REAL(ibv_reg_mr_iova2, "1.8")(domain, address, size, iova, access);
}

/* The region's pins outlast the mapping. */
static struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t size, uint64_t iova,
                                    int file, int access)
{
    if (!shows("dma-bufs"))
        return REAL(ibv_reg_dmabuf_mr, "1.12")(domain, offset, size, iova, file, access);
    if (access & IBV_ACCESS_MW_BIND || (offset ^ iova) % getpagesize())
        return errno = EINVAL, NULL;
    char *pages = file < 0 ? (errno = EBADF, MAP_FAILED)
                           : mmap(NULL, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                                  lseek(file, 0, SEEK_CUR));
    if (pages == MAP_FAILED)
        return NULL;
    struct ibv_mr *region = reg_mr_iova2(domain, pages + offset, size, iova, access);
    munmap(pages, offset + size);
    return region;
}

void *dlsym(void *restrict library, const char *restrict name)
{
#define INSTEAD(call) if (strcmp(name, "ibv_" #call) == 0) return call
    INSTEAD(open_device);
    INSTEAD(create_qp);
    INSTEAD(modify_qp);
    INSTEAD(create_srq);
    INSTEAD(create_ah);
    INSTEAD(reg_mr_iova2);
    INSTEAD(reg_dmabuf_mr);
    __typeof__(&dlsym) find = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return find(library, name);
}
