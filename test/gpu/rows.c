#include "rows.h"
#include <pthread.h>
#include <string.h>

enum { PATTERN_STARTS = 65521 };

int rank, device_count;
static unsigned rows;
static unsigned char noise[LARGEST + PATTERN_STARTS];

uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

void explain_failure(char *text, size_t size) { snprintf(text, size, "rank %d", rank); }

void start_rows(int *count, char ***arguments) {
    int level, size;
    setlinebuf(stdout);
    MPI_Init_thread(count, arguments, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MUST(level != MPI_THREAD_MULTIPLE || size != 2);
    /* CUDA starts after MPI and its first messages, which the library must notice. */
    MPI_Barrier(MPI_COMM_WORLD);
    MUST(!load_driver());
    MUST(cuInit(0));
    MUST(cuDeviceGetCount(&device_count));
    uint64_t state = 1;
    for (size_t index = 0; index < sizeof noise; index++) noise[index] = next_random(&state);
}

int finish_rows(void) {
    unsigned count = rows;
    begin_row("MPI_Finalize");
    MPI_Finalize();
    printf("rank %d: %u rows, %d failures\n", rank, count, failure_count());
    return failure_count() != 0 || count == 0;
}

unsigned begin_row(const char *format, ...) {
    char row[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(row, sizeof row, format, arguments);
    va_end(arguments);
    begin_step(row, ROW_SECONDS);
    return ++rows;
}

const unsigned char *pattern(unsigned seed) { return noise + seed % PATTERN_STARTS; }

void verify_bytes(const char *what, const unsigned char *seen, const unsigned char *wanted,
                  size_t size) {
    if (memcmp(seen, wanted, size) == 0) return;
    size_t at = 0;
    while (seen[at] == wanted[at]) at++;
    verify(false, "byte %zu of %zu in %s is %#x, not %#x", at, size, what, seen[at], wanted[at]);
}

void transfer(int sender, Address address, size_t size, int tag) {
    Context before = current_context();
    if (rank == sender) {
        MUST(MPI_Send((void *)address, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD));
    } else {
        MPI_Status status;
        int received;
        MUST(MPI_Recv((void *)address, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, &status));
        MPI_Get_count(&status, MPI_BYTE, &received);
        verify((size_t)received == size, "received %d bytes", received);
    }
    verify(current_context() == before, "the thread's context changed");
}

static void *transfer_without_context(void *argument) {
    size_t *range = argument;
    verify(current_context() == NULL, "a new thread has a context");
    transfer(0, range[0], range[1], 0);
    return NULL;
}

void transfer_on_new_thread(Address address, size_t size) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, transfer_without_context, (size_t[]){address, size}));
    MUST(pthread_join(thread, NULL));
}

void exchange(Address out, Address in, size_t size) {
    MUST(MPI_Sendrecv((void *)out, size, MPI_BYTE, !rank, 0, (void *)in, size, MPI_BYTE, !rank, 0,
                      MPI_COMM_WORLD, MPI_STATUS_IGNORE));
}
