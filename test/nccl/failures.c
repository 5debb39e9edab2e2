/* Bad input, and peers that close early or die. Each gives an error that names its cause. */
#include "suite.h"
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void garbled_handles(void)
{
    Handle good, bad;
    void *listener, *sender;
    OK(net->listen(context, 0, &good, &listener));
    /* The bytes after the address are padding. */
    int used = sizeof good;
    while (good.bytes[used - 1] == 0)
        used--;
    for (int at = 0; at < used; at++) {
        bad = good, sender = &bad;
        bad.bytes[at] ^= 1 << at % 8;
        REFUSED(net->connect(context, 0, &bad, &sender, NULL), INVALID_ARGUMENT, "connect");
        CHECK(!sender);
    }
    for (int byte = 0; byte <= 0xff; byte += 0xff) {
        memset(&bad, byte, sizeof bad);
        REFUSED(net->connect(context, 0, &bad, &sender, NULL), INVALID_ARGUMENT, "not a UCR");
    }
    OK(net->closeListen(listener));
    transfer_sizes((size_t[]){KIB}, 1, 1);
}

/* Tries to send until that is an error. */
static int send_in_vain(void *sender)
{
    void *request = NULL;
    int status;
    while ((status = net->isend(sender, NULL, 0, -1, NULL, NULL, &request)) == SUCCESS)
        CHECK(!request), sched_yield();
    return status;
}

static void stale_handles(void)
{
    Handle handle;
    void *listener, *sender = NULL, *other = start_plugin();
    OK(net->listen(other, 0, &handle, &listener));
    OK(net->closeListen(listener));
    while (!sender)
        OK(net->connect(context, 0, &handle, &sender, NULL));
    /* A worker answers during its owner's calls, and NCCL's are never far apart. */
    Handle unused;
    void *request = NULL;
    int status;
    OK(net->listen(other, 0, &unused, &listener));
    do OK(net->accept(listener, &request, NULL));
    while ((status = net->isend(sender, NULL, 0, 0, NULL, NULL, &request)) == SUCCESS);
    REFUSED(status, REMOTE_ERROR, "or its listener");
    OK(net->closeSend(sender));
    OK(net->closeListen(listener));
    OK(net->finalize(other));

    while ((status = net->connect(context, 0, &handle, &sender, NULL)) == SUCCESS && !sender) {}
    if (sender) status = send_in_vain(sender);
    REFUSED(status, REMOTE_ERROR, "process ");
    OK(net->closeSend(sender));
}

static void bad_arguments(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 4 * KIB, HOST_POINTER);
    void *data = buffer.bytes, *memory = buffer.memory, *out, *nothing = NULL;
    size_t size = buffer.size, beyond = size + 1;
    int tag = 0;
    REFUSED(net->regMr(link.end, data, size, 4, &out), INTERNAL_ERROR, "pointer type 4");
    REFUSED(net->listen(context, 1, &(Handle){0}, &out), INVALID_ARGUMENT, "no device 1");
    REFUSED(net->test(NULL, &tag, NULL), INVALID_ARGUMENT, "NULL");
    if (rank == link.to) {
        REFUSED(net->isend(link.end, data, 1, 0, memory, NULL, &out), INVALID_ARGUMENT, "one-way");
        REFUSED(net->irecv(link.end, 0, &data, &size, &tag, &memory, NULL, &out), INTERNAL_ERROR,
                "not 0");
        REFUSED(net->irecv(link.end, 1, &data, &size, &tag, &nothing, NULL, &out), INVALID_ARGUMENT,
                "regMr");
        REFUSED(net->irecv(link.end, 1, &data, &beyond, &tag, &memory, NULL, &out),
                INVALID_ARGUMENT, "outside");
    } else {
        REFUSED(net->isend(link.end, data, 1024 * MIB + 1, 0, memory, NULL, &out), INTERNAL_ERROR,
                "limit");
    }
    transfer(&link, buffer, size, 0);
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

static void bad_setting(void)
{
    void *refused = &refused;
    OK(net->finalize(context));
    setenv("UCR_CLOSE_TIMEOUT", "soon", 1);
    REFUSED(net->init(&refused, 1, NULL, NULL, NULL), INVALID_ARGUMENT, "UCR_CLOSE_TIMEOUT");
    OK(net->finalize(refused));
    unsetenv("UCR_CLOSE_TIMEOUT");
    context = start_plugin();
}

/* NCCL leaves its listeners open when it is aborted while connecting. */
static void finalized_with_a_listener(void)
{
    void *listener, *receiver;
    Census before = take_census();
    void *other = start_plugin();
    OK(net->listen(other, 0, &(Handle){0}, &listener));
    OK(net->finalize(other));
    check_no_leaks(&before);
    REFUSED(net->accept(listener, &receiver, NULL), INVALID_ARGUMENT, "finalized");
    OK(net->closeListen(listener));
}

/* What was sent before the close arrives, and the receive after it fails. */
static void sender_closes_early(void)
{
    Link link = open_link();
    Buffer buffer = new_buffer(&link, 2 * KIB, HOST_POINTER);
    Transfer first = prepare(&link, part(buffer, 0, KIB), KIB, 0);
    if (rank == link.to) CHECK(try_start(&first));
    void *second = rank == link.to ? post(link.end, part(buffer, KIB, KIB), 0) : NULL;
    barrier();
    complete(&first, 1);
    if (rank == link.to) REFUSED(wait_for(second, NULL), REMOTE_ERROR, "closed the connection");
    free_buffer(&link, buffer);
    close_links(&link, 1);
}

/* As when a communicator is aborted: one end deregisters, frees and closes with every slot in use.
 * Its pages are then gone, so a late access would be a crash. */
static void abandoned_transfers(void)
{
    const size_t size = 256 * KIB;
    for (int quitter = 0; quitter < 2; quitter++) {
        Link link = open_link();
        Buffer buffer = new_buffer(&link, MAX_RECEIVES * size, HOST_POINTER);
        void *requests[MAX_RECEIVES];
        int count = rank == link.to ? MAX_RECEIVES : MAX_RECEIVES / 2;
        for (int i = 0; i < count && rank == link.to; i++)
            requests[i] = post(link.end, part(buffer, i * size, size), 0);
        barrier();
        for (int i = 0; i < count && rank == link.from; i++)
            requests[i] = send_when_posted(link.end, buffer, size, 0);
        barrier();
        if (rank != quitter) {
            int status = SUCCESS;
            for (int i = 0; i < count && status == SUCCESS; i++)
                status = wait_for(requests[i], NULL);
            if (status == SUCCESS) status = send_in_vain(link.end);
            REFUSED(status, REMOTE_ERROR, "closed the connection");
        }
        double start = now();
        free_buffer(&link, buffer);
        close_links(&link, 1);
        /* It must not take UCR_CLOSE_TIMEOUT. */
        CHECK(now() < start + 9);
    }
}

/* Connects both ways with the process at the other end of `socket`: links[0] sends. */
static void meet(int socket, Link links[2])
{
    Handle mine, theirs;
    void *listener;
    OK(net->listen(context, 0, &mine, &listener));
    CHECK(write(socket, &mine, sizeof mine) == sizeof mine);
    CHECK(recv(socket, &theirs, sizeof theirs, MSG_WAITALL) == sizeof theirs);
    links[0] = (Link){.from = rank, .to = -1}, links[1] = (Link){.from = -1, .to = rank};
    for (; !links[0].end || !links[1].end; sched_yield()) {
        if (!links[0].end) OK(net->connect(context, 0, &theirs, &links[0].end, NULL));
        if (!links[1].end) OK(net->accept(listener, &links[1].end, NULL));
    }
    OK(net->closeListen(listener));
    exchange(links, 2, 2, 100 * KIB, 1);
}

/* It posts one receive and stops, so that a long send to it stays in flight. */
void be_victim(void)
{
    Link links[2];
    begin_step("the victim", 300);
    context = start_plugin();
    meet(STDIN_FILENO, links);
    post(links[1].end, new_buffer(&links[1], 16 * MIB, HOST_POINTER), 0);
    /* The other process has seen the receive when this message is done. */
    exchange(links, 1, 1, 100 * KIB, 1);
    for (;;)
        raise(SIGSTOP);
}

/* The peer is a child, since mpirun would end the job with a rank. */
static void killed_peer(void)
{
    int sockets[2], state;
    pid_t victim;
    posix_spawn_file_actions_t actions;
    Link links[2], bystander = open_link();
    if (rank == 0) {
        CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0);
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
        char *arguments[] = {"suite", "--victim", NULL};
        CHECK(posix_spawn(&victim, "/proc/self/exe", &actions, NULL, arguments, __environ) == 0);
        posix_spawn_file_actions_destroy(&actions);
        close(sockets[1]);
        meet(sockets[0], links);
        close(sockets[0]);
        exchange(&links[1], 1, 1, 100 * KIB, 1);
        CHECK(waitpid(victim, &state, WUNTRACED) == victim && WIFSTOPPED(state));

        Buffer buffer = new_buffer(links, 32 * MIB, HOST_POINTER);
        void *send = send_when_posted(links[0].end, buffer, 16 * MIB, 0);
        void *receive = post(links[1].end, part(buffer, 16 * MIB, 16 * MIB), 0);
        double start = now();
        CHECK(kill(victim, SIGKILL) == 0);
        REFUSED(wait_for(receive, NULL), REMOTE_ERROR, "peer");
        REFUSED(wait_for(send, NULL), REMOTE_ERROR, "peer");
        REFUSED(send_in_vain(links[0].end), REMOTE_ERROR, "peer");
        free_buffer(links, buffer);
        close_links(links, 2);
        printf("the errors had come, and all was closed, %.3f s after the kill\n", now() - start);
        CHECK(now() < start + 5 && waitpid(victim, NULL, 0) == victim);
    }
    exchange(&bystander, 1, 1, MIB, 1);
    close_links(&bystander, 1);
}

const Scenario failure_scenarios[] = {
    {"garbled-handles", 2, .run = garbled_handles},
    {"stale-handles", 2, .run = stale_handles},
    {"bad-arguments", 2, .run = bad_arguments},
    {"bad-setting", 2, .run = bad_setting},
    {"listener-left-open", 2, .run = finalized_with_a_listener},
    {"sender-closes-early", 2, .run = sender_closes_early},
    {"abandoned-transfers", 2, .run = abandoned_transfers},
    {"killed-peer", 2, .run = killed_peer},
    {0},
};
