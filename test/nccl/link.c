/* Connections, buffers and patterned messages, through the plugin's table alone. */
#include "suite.h"
#include "../gpu/driver_calls.h"
#include <sched.h>
#include <sys/mman.h>

#define BLANK 0xa5

void open_links(Link *links, int count)
{
    Handle handles[count];
    void *listeners[count];
    int missing = 0;
    for (int i = 0; i < count; i++) {
        Link *link = &links[i];
        link->end = NULL, link->count = 0;
        missing += rank == link->from || rank == link->to;
        if (rank == link->to) OK(net->listen(context, 0, &handles[i], &listeners[i]));
        pass(link->to, link->from, &handles[i], sizeof(Handle));
        link->salt = 0;
        for (int at = 0; at < 32 && (rank == link->from || rank == link->to); at++)
            link->salt = link->salt * 131 + handles[i].bytes[at];
    }
    for (; missing > 0; sched_yield())
        for (int i = 0; i < count; i++) {
            Link *link = &links[i];
            if (link->end) continue;
            if (rank == link->from) OK(net->connect(context, 0, &handles[i], &link->end, NULL));
            if (rank == link->to) OK(net->accept(listeners[i], &link->end, NULL));
            if (rank == link->to && link->end) OK(net->closeListen(listeners[i]));
            missing -= link->end != NULL;
        }
}

void close_links(Link *links, int count)
{
    for (Link *link = links; link < links + count; link++)
        if (link->end) OK((rank == link->from ? net->closeSend : net->closeRecv)(link->end));
}

Link open_link(void)
{
    Link link = {.from = 0, .to = 1};
    open_links(&link, 1);
    return link;
}

int all_pairs(Link *links)
{
    int count = 0;
    for (int from = 0; from < ranks; from++)
        for (int to = 0; to < ranks; to++)
            if (from != to) links[count++] = (Link){.from = from, .to = to};
    return count;
}

/* Pages of its own, so that freeing them ends whatever an adapter has cached. */
static unsigned char *new_pages(size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

Buffer new_buffer(Link *link, size_t size, int type)
{
    Buffer buffer = {.size = size, .type = type};
    if (type == CUDA_POINTER) MUST(cuMemAlloc((Address *)&buffer.bytes, size));
    else buffer.bytes = new_pages(size);
    OK(net->regMr(link->end, buffer.bytes, size, type, &buffer.memory));
    return buffer;
}

Buffer new_mapped_buffer(Link *link, size_t size)
{
    /* The driver maps whole granules. */
    size += -size % (2 * MIB);
    Buffer buffer = {(void *)map_chunks(0, AS_DESCRIPTOR, 1, size), size, CUDA_POINTER, NULL, true};
    OK(net->regMr(link->end, buffer.bytes, size, CUDA_POINTER, &buffer.memory));
    return buffer;
}

void free_buffer(Link *link, Buffer buffer)
{
    OK(net->deregMr(link->end, buffer.memory));
    if (buffer.is_mapped) unmap_chunks((Address)buffer.bytes, 1, buffer.size);
    else if (buffer.type == CUDA_POINTER) MUST(cuMemFree((Address)buffer.bytes));
    else CHECK(munmap(buffer.bytes, buffer.size) == 0);
}

Buffer part(Buffer buffer, size_t offset, size_t size)
{
    buffer.bytes += offset, buffer.size = size;
    return buffer;
}

/* No two words of a message are alike, so bytes that land at the wrong offset show. */
static uint64_t word(size_t at, uint64_t seed)
{
    uint64_t mixed = (at + 1) * 0x9e3779b97f4a7c15 + seed * 0xd1342543de82ef95;
    return mixed ^ mixed >> 32;
}

void fill(Buffer buffer, size_t size, uint64_t seed)
{
    unsigned char *bytes = buffer.type == CUDA_POINTER ? new_pages(size) : buffer.bytes;
    size_t at = 0;
    for (; at + 8 <= size; at += 8)
        memcpy(bytes + at, &(uint64_t){word(at, seed)}, 8);
    memcpy(bytes + at, &(uint64_t){word(at, seed)}, size - at);
    if (buffer.type == HOST_POINTER) return;
    /* As with NCCL, the data is in place before the plugin hears of it. */
    MUST(cuMemcpy((Address)buffer.bytes, (Address)bytes, size));
    MUST(cuStreamSynchronize(NULL));
    munmap(bytes, size);
}

void blank(Buffer buffer)
{
    if (buffer.type == HOST_POINTER) return (void)memset(buffer.bytes, BLANK, buffer.size);
    MUST(cuMemsetD8((Address)buffer.bytes, BLANK, buffer.size));
    MUST(cuStreamSynchronize(NULL));
}

void check_received(Buffer buffer, size_t size, uint64_t seed)
{
    unsigned char *bytes = buffer.type == CUDA_POINTER ? new_pages(buffer.size) : buffer.bytes;
    if (bytes != buffer.bytes) MUST(cuMemcpy((Address)bytes, (Address)buffer.bytes, buffer.size));
    size_t at = 0;
    while (at + 8 <= size && memcmp(bytes + at, &(uint64_t){word(at, seed)}, 8) == 0)
        at += 8;
    if (at + 8 <= size || memcmp(bytes + at, &(uint64_t){word(at, seed)}, size - at) != 0)
        FAIL("a message of %zu bytes is wrong at %zu", size, at);
    for (at = size; at < buffer.size; at++)
        if (bytes[at] != BLANK) FAIL("a message of %zu bytes changed byte %zu", size, at);
    if (bytes != buffer.bytes) munmap(bytes, buffer.size);
}

Transfer prepare(Link *link, Buffer buffer, size_t size, int tag)
{
    uint64_t seed = link->salt + link->count++;
    if (rank == link->from) fill(buffer, size, seed);
    else blank(buffer);
    return (Transfer){.link = link, .buffer = buffer, .size = size, .seed = seed, .tag = tag};
}

void *post(void *receiver, Buffer buffer, int tag)
{
    /* NCCL says so that it could do without this receive's completion. */
    void *request = (void *)1;
    OK(net->irecv(receiver, 1, (void **)&buffer.bytes, &buffer.size, &tag, &buffer.memory, NULL,
                  &request));
    CHECK(request != (void *)1);
    return request;
}

bool try_start(Transfer *it)
{
    if (it->request) return true;
    if (rank == it->link->to) it->request = post(it->link->end, it->buffer, it->tag);
    else
        OK(net->isend(it->link->end, it->buffer.bytes, it->size, it->tag, it->buffer.memory, NULL,
                      &it->request));
    return it->request;
}

bool try_finish(Transfer *it)
{
    int done = -1, size = -1;
    if (it->done) return true;
    OK(net->test(it->request, &done, &size));
    if (done == 0) return false;
    if (size != (int)it->size) FAIL("a message of %zu bytes was reported as %d", it->size, size);
    if (rank == it->link->to && it->buffer.type == CUDA_POINTER) {
        void *flush = (void *)1;
        OK(net->iflush(it->link->end, 1, (void **)&it->buffer.bytes, &size, &it->buffer.memory,
                       &flush));
        if (flush) OK(wait_for(flush, NULL));
    }
    if (rank == it->link->to) check_received(it->buffer, it->size, it->seed);
    return it->done = true;
}

void complete(Transfer *transfers, int count)
{
    for (int done = 0; done < count; sched_yield()) {
        Link *blocked = NULL;
        done = 0;
        /* Each link's transfers lie together. */
        for (Transfer *it = transfers; it < transfers + count; it++)
            if (it->link == blocked || !try_start(it)) blocked = it->link;
            else done += try_finish(it);
    }
}

void transfer(Link *link, Buffer buffer, size_t size, int tag)
{
    Transfer one = prepare(link, buffer, size, tag);
    complete(&one, 1);
}

void exchange(Link *links, int count, int depth, size_t size, int rounds)
{
    Buffer buffers[count];
    Transfer transfers[count * depth];
    for (int i = 0; i < count; i++)
        if (links[i].end) buffers[i] = new_buffer(&links[i], depth * size, HOST_POINTER);
    for (int round = 0; round < rounds; round++) {
        int open = 0;
        for (int i = 0; i < count; i++)
            for (int slot = 0; slot < depth && links[i].end; slot++) {
                Buffer room = part(buffers[i], slot * size, size);
                transfers[open++] = prepare(&links[i], room, size, slot);
            }
        complete(transfers, open);
    }
    for (int i = 0; i < count; i++)
        if (links[i].end) free_buffer(&links[i], buffers[i]);
}

void transfer_sizes(const size_t *sizes, int count, int times)
{
    Link link = open_link();
    for (int i = 0; i < count; i++) {
        Buffer buffer = new_buffer(&link, sizes[i] + 64, HOST_POINTER);
        for (int time = 0; time < times; time++)
            transfer(&link, buffer, sizes[i], i);
        free_buffer(&link, buffer);
    }
    close_links(&link, 1);
}

void *send_when_posted(void *sender, Buffer buffer, size_t size, int tag)
{
    void *request = NULL;
    for (; !request; sched_yield())
        OK(net->isend(sender, buffer.bytes, size, tag, buffer.memory, NULL, &request));
    return request;
}

int wait_for(void *request, int *sizes)
{
    int done = 0, status = SUCCESS;
    for (CHECK(request); !done && status == SUCCESS; sched_yield())
        status = net->test(request, &done, sizes);
    return status;
}
