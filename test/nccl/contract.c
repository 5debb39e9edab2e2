/* The rest of what NCCL relies on, and the proof that the census sees leaks. */
#include "suite.h"
#include "../gpu/driver_calls.h"
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

static void properties(void)
{
    int devices = 0, lines = logged[LOG_INFO];
    Properties it;
    OK(net->devices(&devices));
    OK(net->getProperties(0, &it));
    CHECK(devices == 1);
    REFUSED(net->getProperties(1, &it), INVALID_ARGUMENT, "no device 1");
    char name[16] = "ucr";
    if (strstr(getenv("UCX_TLS"), "rc_verbs")) sprintf(name, "rxe%d:1", rank);
    CHECK(strcmp(net->name, "UCR") == 0 && strcmp(it.name, name) == 0 && !it.pciPath);
    CHECK(it.speed > 0 && it.latency > 0 && it.maxRecvs == MAX_GROUP && it.maxComms >= 65536);
    CHECK(it.maxP2pBytes == 1024 * MIB && it.maxCollBytes == 1024 * MIB);
    CHECK(it.regIsGlobal && it.vProps.ndevs == 1 && it.maxMultiRequestSize == 1);
    OK(net->finalize(start_plugin()));
    CHECK(logged[LOG_INFO] > lines);

    OK(net->finalize(context));
    char *transports = strdup(getenv("UCX_TLS"));
    setenv("UCX_TLS", "^cuda", 1);
    context = start_plugin();
    OK(net->getProperties(0, &it));
    CHECK(it.ptrSupport == HOST_POINTER);
    setenv("UCX_TLS", transports, 1);
    free(transports);
}

/* Every slot holds a group of 1 to 8 buffers. Each group's are sent last first, some with no bytes. */
static void grouped_receives(void)
{
    enum { ROOM = 12 << 10, ALL = MAX_RECEIVES * MAX_GROUP };
    Link link = open_link();
    Buffer buffer = new_buffer(&link, ALL * ROOM, HOST_POINTER);
    for (int smallest = 1; smallest <= MAX_GROUP; smallest += MAX_GROUP - 1) {
        Transfer all[MAX_RECEIVES][MAX_GROUP];
        int counts[MAX_RECEIVES], sizes[MAX_GROUP];
        void *receives[MAX_RECEIVES];
        for (int slot = 0; slot < MAX_RECEIVES; slot++) {
            void *data[MAX_GROUP], *memories[MAX_GROUP], *request;
            size_t rooms[MAX_GROUP];
            int tags[MAX_GROUP], count = counts[slot] = smallest + slot % (MAX_GROUP + 1 - smallest);
            for (int i = 0; i < count; i++) {
                Buffer room = part(buffer, (slot * MAX_GROUP + i) * ROOM, ROOM);
                all[slot][i] = prepare(&link, room, (slot + i) % 5 * (ROOM / 4), tags[i] = i - 3);
                data[i] = room.bytes, rooms[i] = ROOM, memories[i] = room.memory;
            }
            if (rank == link.to)
                OK(net->irecv(link.end, count, data, rooms, tags, memories, NULL, &receives[slot]));
            for (int i = count - 1; i >= 0 && rank == link.from; i--) {
                Transfer *it = &all[slot][i];
                it->request = send_when_posted(link.end, it->buffer, it->size, it->tag);
                if (i == 0) continue;
                /* The group is still the oldest, and that tag is used up. */
                OK(net->isend(link.end, data[i], 1, it->tag, buffer.memory, NULL, &request));
                CHECK(!request);
            }
        }
        for (int slot = 0; slot < MAX_RECEIVES; slot++) {
            if (rank == link.from) complete(all[slot], counts[slot]);
            else OK(wait_for(receives[slot], sizes));
            for (int i = 0; i < counts[slot] && rank == link.to; i++) {
                CHECK(sizes[i] == (int)all[slot][i].size);
                check_received(all[slot][i].buffer, sizes[i], all[slot][i].seed);
            }
        }
    }
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

/* Ranks that are threads of one process may connect through one worker, or through two. */
static void within_one_process(void)
{
    void *contexts[] = {context, start_plugin()};
    for (int i = 0; i < 2; i++) {
        Handle handle;
        void *listener, *receiver = NULL;
        Link link = {0};
        OK(net->listen(contexts[i], 0, &handle, &listener));
        OK(net->accept(listener, &receiver, NULL));
        for (CHECK(!receiver); !link.end || !receiver; sched_yield()) {
            if (!link.end) OK(net->connect(context, 0, &handle, &link.end, NULL));
            if (!receiver) OK(net->accept(listener, &receiver, NULL));
        }
        OK(net->closeListen(listener));
        /* One registration serves both communicators. */
        Buffer both = new_buffer(&link, 2 * MIB, HOST_POINTER), to = part(both, MIB, MIB);
        fill(both, MIB, i);
        void *receive = post(receiver, to, 0);
        OK(wait_for(send_when_posted(link.end, both, MIB, 0), NULL));
        OK(wait_for(receive, NULL));
        check_received(to, MIB, i);
        free_buffer(&link, both);
        OK(net->closeSend(link.end));
        OK(net->closeRecv(receiver));
    }
    OK(net->finalize(contexts[1]));
}

static void *use_link(void *link)
{
    for (int i = 0; i < 2 * scaled(4); i++)
        exchange(link, 1, 4, i % 2 ? 200 : 100 * KIB, 5);
    close_links(link, 1);
    return NULL;
}

/* NCCL connects on one thread while another transfers. */
static void several_threads(void)
{
    enum { COUNT = 6 };
    Link links[COUNT];
    pthread_t threads[COUNT];
    for (int i = 0; i < COUNT; i++) {
        links[i] = (Link){.from = i % 2, .to = 1 - i % 2};
        open_links(&links[i], 1);
        CHECK(pthread_create(&threads[i], NULL, use_link, &links[i]) == 0);
    }
    for (int i = 0; i < COUNT; i++)
        pthread_join(threads[i], NULL);
}

/* NCCL 2.28 and 2.29 unload the plugin with the last communicator, and then ask for this name. */
static void reloaded_by_the_default_name(void)
{
    OK(net->finalize(context));
    unload_plugin();
    load_plugin("libnccl-net.so");
    context = start_plugin();
    transfer_sizes((size_t[]){8, MIB}, 2, 1);
}

enum { DEPTH = 8, SIZE = CHUNK_SIZE };

static void *free_on_gpu(void *memory)
{
    enter_primary(0);
    MUST(cuMemFree((Address)memory));
    return NULL;
}

/* As NCCL's kernel does, the default stream waits for the transfer, from before the registration.
 * Meanwhile a cudaFree waits for that stream, and holds up every copy in the same context. */
static void transfer_to_a_waiting_stream(Address memory)
{
    enum { EQUAL = 1 };
    Link link = open_link();
    Buffer buffer = {.bytes = (void *)memory, .size = DEPTH * SIZE, .type = CUDA_POINTER};
    Transfer transfers[DEPTH];
    Address word, spare;
    pthread_t freeing;
    for (int i = 0; i < DEPTH; i++)
        transfers[i] = prepare(&link, part(buffer, i * SIZE, SIZE), SIZE, 0);
    MUST(cuMemAlloc(&spare, SIZE));
    MUST(cuMemAllocHost(&word, 4));
    *(volatile int *)word = 0;
    MUST(cuStreamWaitValue32(NULL, word, 1, EQUAL));
    OK(net->regMr(link.end, buffer.bytes, buffer.size, CUDA_POINTER, &buffer.memory));
    CHECK(pthread_create(&freeing, NULL, free_on_gpu, (void *)spare) == 0);
    nap(0.05);
    for (Transfer *it = transfers; it < transfers + DEPTH; it++) {
        it->buffer.memory = buffer.memory;
        it->request = rank == link.to ? post(link.end, it->buffer, 0)
                                      : send_when_posted(link.end, it->buffer, SIZE, 0);
    }
    for (int i = 0; i < DEPTH; i++)
        OK(wait_for(transfers[i].request, NULL));
    *(volatile int *)word = 1;
    pthread_join(freeing, NULL);
    for (int i = 0; i < DEPTH && rank == link.to; i++)
        check_received(transfers[i].buffer, SIZE, transfers[i].seed);
    MUST(cuStreamSynchronize(NULL));
    MUST(cuMemFreeHost(word));
    OK(net->deregMr(link.end, buffer.memory));
    close_links(&link, 1);
}

/* NCCL maps its buffers so, or with NCCL_CUMEM_ENABLE=0 takes them from cudaMalloc. */
static void stream_waits_for_the_transfer(void)
{
    Address memory = map_chunks(0, AS_DESCRIPTOR, DEPTH, SIZE);
    transfer_to_a_waiting_stream(memory);
    unmap_chunks(memory, DEPTH, SIZE);
    MUST(cuMemAlloc(&memory, DEPTH * SIZE));
    transfer_to_a_waiting_stream(memory);
    MUST(cuMemFree(memory));
}

static void *wait_for_hang_up(void *descriptor)
{
    CHECK(read(*(int *)descriptor, &(char){0}, 1) == 0);
    return NULL;
}

static void census_sees_leaks(void)
{
    int ends[2];
    pthread_t thread;
    Link link = open_link();
    exchange(&link, 1, 1, MIB, 1);
    close_links(&link, 1);
    CHECK(pipe(ends) == 0);
    Census before = take_census();
    unsigned expected = 0;
    CHECK(leaks_since(&before, 0) == expected);

    int descriptor = open("/dev/null", O_RDONLY);
    CHECK(leaks_since(&before, 0) == (expected |= 1 << DESCRIPTORS));
    void *page = mmap(NULL, 4096, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(leaks_since(&before, 0) == (expected |= 1 << MAPPINGS));
    CHECK(pthread_create(&thread, NULL, wait_for_hang_up, &ends[0]) == 0);
    CHECK(leaks_since(&before, 0) == (expected |= 1 << THREADS));
    link = open_link();
    Buffer buffer = new_buffer(&link, MIB, HOST_POINTER);
    transfer(&link, buffer, MIB, 0);
    expected |= 1 << CONNECTIONS | 1 << REGISTRATIONS;
    if (has_verbs()) expected |= 1 << CQS | 1 << QPS | 1 << MRS;
    CHECK(leaks_since(&before, 0) == expected);
    /* The protection domains are the plugin's own, from init to finalize. */
    CHECK((before.of[PDS] > 0) == has_verbs());

    free_buffer(&link, buffer);
    close_links(&link, 1);
    close(descriptor), munmap(page, 4096), close(ends[1]);
    pthread_join(thread, NULL);
    check_no_leaks(&before);
    close(ends[0]);
}

const Scenario contract_scenarios[] = {
    {"properties", 2, .run = properties},
    {"grouped-receives", 2, .run = grouped_receives},
    {"within-one-process", 2, .run = within_one_process},
    {"several-threads", 2, .run = several_threads},
    {"reloaded", 2, .run = reloaded_by_the_default_name},
    {"census-sees-leaks", 2, .run = census_sees_leaks},
    {"waiting-stream", 2, stream_waits_for_the_transfer, .needs = GPU},
    {0},
};
