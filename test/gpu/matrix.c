/* Send allocator x receive allocator x size x which context allocates and which one calls MPI. */
#include "buffers.h"
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    Context allocating, calling;
    bool new_thread;
} Binding;

static void run_row(Binding binding, Allocator from, Allocator to, size_t offset, size_t size) {
    unsigned seed = begin_row("%s to %s, %zu bytes at offset %zu, %s", allocator_names[from],
                              allocator_names[to], size, offset, binding.name);
    Buffer buffer = allocate(rank == 0 ? from : to, binding.allocating, offset, size);
    prepare(buffer, seed);
    MUST(cuCtxSetCurrent(binding.calling));
    verify(current_context() == binding.calling, "the test bound the wrong context");
    if (binding.new_thread) transfer_on_new_thread(buffer.address, size);
    else transfer(0, buffer.address, size, 0);
    if (rank == 1) check(buffer, seed);
    release(buffer);
}

/* In the quick form each allocator still sends and receives each large size under each binding. */
static bool sampled(size_t from, size_t to, size_t variant) {
    return is_full() || to == (from + variant) % ALLOCATORS;
}

static void run_bindings(const Binding *bindings, size_t count) {
    const size_t sizes[] = {8, 4 * MIB, 16 * MIB};
    for (size_t binding = 0; binding < count; binding++)
        for (size_t size = 0; size < LENGTH(sizes); size++)
            for (Allocator from = 0; from < ALLOCATORS; from++)
                for (Allocator to = 0; to < ALLOCATORS; to++)
                    if (size == 0 || sampled(from, to, 2 * binding + size - 1) ||
                        from + to == DEVICE)
                        run_row(bindings[binding], from, to, 0, sizes[size]);
}

CASE(matrix) {
    Context user = create_context(0);
    Binding bindings[] = {
        {"the same primary context", primary, primary, false},
        {"no context current", primary, NULL, false},
        {"sent from another thread", primary, primary, true},
        {"allocated under the primary, sent under a user context", primary, user, false},
        {"allocated under a user context, sent under the primary", user, primary, false},
    };
    run_bindings(bindings, LENGTH(bindings));
    MUST(cuCtxDestroy(user));
}

CASE(two_devices) {
    Context first = primary, second = retain_primary(1);
    Binding bindings[] = {
        {"allocated on device 1, sent from a thread on device 0", second, first, false},
        {"each rank on its own device, sent from a thread on the other", rank == 0 ? first : second,
         rank == 0 ? second : first, false},
    };
    run_bindings(bindings, LENGTH(bindings));
}

CASE(offsets) {
    const size_t sizes[] = {1, 4099, 70001, 4 * MIB + 3}, starts[] = {1, 3, 255, 4097, MIB + 7};
    Binding binding = {"no context current", primary, NULL, false};
    for (size_t size = 0; size < LENGTH(sizes); size++)
        for (Allocator from = 0; from < ALLOCATORS; from++)
            for (Allocator to = 0; to < ALLOCATORS; to++)
                if (sizes[size] < MIB || sampled(from, to, 0))
                    run_row(binding, from, to, starts[(from + to + size + rank) % LENGTH(starts)],
                            sizes[size]);
}

/* Many short messages in flight at once, of uneven lengths, which share their copies. */
CASE(bursts) {
    enum { MESSAGES = 150 };
    const size_t lengths[] = {8, 1, 16, 4096, 7, 33333};
    size_t starts[MESSAGES + 1] = {0};
    for (size_t index = 0; index < MESSAGES; index++)
        starts[index + 1] = starts[index] + lengths[index % LENGTH(lengths)];
    for (Allocator from = 0; from < PINNED; from++)
        for (int sender = 0; sender < 2; sender++) {
            Allocator to = sender ? from : DEVICE;
            unsigned seed = begin_row("a burst from rank %d, %s to %s", sender,
                                      allocator_names[from], allocator_names[to]);
            Buffer buffer = allocate(rank == sender ? from : to, primary, 0, starts[MESSAGES]);
            MPI_Request requests[MESSAGES];
            if (rank == sender) fill(buffer, seed);
            else poison(buffer);
            for (size_t index = 0; index < MESSAGES; index++) {
                void *start = (void *)(buffer.address + starts[index]);
                int length = starts[index + 1] - starts[index];
                if (rank == sender)
                    MPI_Isend(start, length, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[index]);
                else MPI_Irecv(start, length, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[index]);
            }
            MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
            check(buffer, seed);
            release(buffer);
        }
}

typedef enum { AFTER_COPY, AFTER_SET, AFTER_DEVICE_COPY, RECEIVE_AFTER_SET, WRITES } Write;

/* The write queues behind other work, so it is still to come when MPI is called. A copy from the
 * host waits for that work, and only its last part is outstanding. */
static void write_then_transfer(Buffer buffer, Write write, unsigned seed) {
    unsigned char *wanted = malloc(buffer.size);
    Buffer source = allocate(DEVICE, buffer.context, 0, buffer.size);
    bool writes = rank == (write == RECEIVE_AFTER_SET);
    if (write == AFTER_SET) memset(wanted, seed % 128, buffer.size);
    else memcpy(wanted, pattern(seed), buffer.size);
    fill(source, seed);
    if (rank == 0 && !writes) fill(buffer, seed);
    else poison(buffer);
    MPI_Barrier(MPI_COMM_WORLD);
    if (writes) {
        occupy(NULL, 3);
        if (write == AFTER_COPY) MUST(cuMemcpy(buffer.address, (Address)wanted, buffer.size));
        else if (write == AFTER_DEVICE_COPY)
            MUST(cuMemcpy(buffer.address, source.address, buffer.size));
        else MUST(cuMemsetD8(buffer.address, seed % 128, buffer.size));
    }
    transfer(0, buffer.address, buffer.size, 0);
    if (rank == 1) check_against(buffer, wanted);
    release(source);
    free(wanted);
}

CASE(unsynchronised) {
    const char *names[] = {"send after a copy from the host", "send after a memset",
                           "send after a copy on the device", "receive after a memset"};
    const size_t sizes[] = {8, 32768, 4 * MIB};
    for (Allocator allocator = 0; allocator < PINNED; allocator++)
        for (size_t size = 0; size < LENGTH(sizes); size++)
            for (Write write = 0; write < WRITES; write++) {
                Buffer buffer = allocate(allocator, primary, 0, sizes[size]);
                for (int use = 1; use <= 2; use++) {
                    unsigned seed = begin_row("%s, %s, %zu bytes, use %d", names[write],
                                              allocator_names[allocator], sizes[size], use);
                    write_then_transfer(buffer, write, seed);
                }
                release(buffer);
            }
}
