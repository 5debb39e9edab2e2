/* Holds NCCL's plugin to the eight-gpus tree: a device for each port, on which its connections then run. */
#include "../nccl/plugin.h"
#include <dlfcn.h>
#include <string.h>

#include "../harness/check.h"

#define OK(call) CHECK((call) == SUCCESS)

enum { DEVICES = 8, SIZE = 64 << 10 };

static const Plugin *net;
static void *context;

/* Adds what each port has read to its place in `moved`. */
static void note(void *moved, const char *name, uint64_t bytes)
{
    int port;
    if (sscanf(name, "rc_verbs/bytes/rxe%d:", &port) == 1)
        ((uint64_t *)moved)[port] += bytes;
}

static void pass(int from, int to, size_t size)
{
    static _Alignas(128) char sent[SIZE], received[SIZE];
    void *listener, *sender = NULL, *receiver = NULL, *memories[2], *requests[2] = {0};
    Handle handle;
    for (size_t at = 0; at < size; at++)
        sent[at] = at % 251 + from + size;
    OK(net->listen(context, to, &handle, &listener));
    while (!sender || !receiver) {
        if (!sender) OK(net->connect(context, from, &handle, &sender, NULL));
        if (!receiver) OK(net->accept(listener, &receiver, NULL));
    }
    OK(net->regMr(sender, sent, SIZE, HOST_POINTER, &memories[0]));
    OK(net->regMrDmaBuf(receiver, received, SIZE, HOST_POINTER, 0, -1, &memories[1]));
    OK(net->irecv(receiver, 1, (void *[]){received}, &size, (int[]){0}, &memories[1], NULL, &requests[1]));
    for (int done[2] = {0}; !done[0] || !done[1];) {
        if (!requests[0]) OK(net->isend(sender, sent, size, 0, memories[0], NULL, &requests[0]));
        for (int end = 0; end < 2; end++)
            if (requests[end] && !done[end]) OK(net->test(requests[end], &done[end], NULL));
    }
    CHECK(memcmp(sent, received, size) == 0);
    OK(net->deregMr(sender, memories[0]) | net->deregMr(receiver, memories[1]));
    OK(net->closeSend(sender) | net->closeRecv(receiver) | net->closeListen(listener));
}

int main(int count, char **arguments)
{
    void *library = dlopen(arguments[count - 1], RTLD_NOW);
    CHECK(library && (net = dlsym(library, "ncclNetPlugin_v11")));
    OK(net->init(&context, 1, NULL, NULL, NULL));
    OK(net->devices(&count));
    CHECK(count == DEVICES);
    const int gpu_beside[DEVICES] = {1, 3, 0, 2, 5, 7, 4, 6};
    Properties all[DEVICES];
    for (int device = 0; device < DEVICES; device++) {
        Properties *it = &all[device];
        char name[16], gpu[64];
        OK(net->getProperties(device, it));
        printf("%s %s %lx %d Mb/s\n", it->name, it->pciPath, it->guid, it->speed);
        sprintf(name, "rxe%d:1", device);
        sprintf(gpu, "/sys/bus/pci/devices/0000:f%d:00.0/../..", gpu_beside[device]);
        char *on_its_switch = realpath(gpu, NULL);
        CHECK(strcmp(it->name, name) == 0 && strstr(it->pciPath, on_its_switch) == it->pciPath);
        CHECK(it->guid && (device == 0 || it->guid != all[device - 1].guid) && it->port == 1);
        CHECK(it->speed > 0 && it->ptrSupport == (HOST_POINTER | CUDA_POINTER | DMA_BUF_POINTER));
        CHECK(it->vProps.ndevs == 1 && it->vProps.devs[0] == device);
    }
    uint64_t moved[DEVICES] = {0};
    pass(2, 7, SIZE);
    pass(2, 7, 1000);
    pass(7, 5, SIZE);
    OK(((Counters)dlsym(library, "ucr_nccl_counters"))(context, note, moved));
    for (int device = 0; device < DEVICES; device++)
        CHECK(moved[device] == (device == 5 || device == 7 ? SIZE : 0));
    return net->finalize(context);
}
