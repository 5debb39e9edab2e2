/* Point-to-point messages and collectives, at sizes on both sides of every likely protocol switch. */
#include <mpi.h>
#include <unistd.h>

#include "ranks.h"

static const int SIZES[] = {0, 1, 8, 57, 1000, 8192, 8193, 32769, 100000, 1 << 20, (4 << 20) + 3};

typedef int send_function(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void arrives_intact(send_function *send, int size, int distance, int receive_first)
{
    int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
    unsigned char *out = pattern(size, rank), *in = zeroed(size + 8);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    if (receive_first) {
        MPI_Irecv(in, size + 8, MPI_BYTE, from, 5, WORLD, &requests[0]);
        MPI_Barrier(WORLD);
        send(out, size, MPI_BYTE, to, 5, WORLD, &requests[1]);
    } else {
        MPI_Message message;
        send(out, size, MPI_BYTE, to, 5, WORLD, &requests[1]);
        MPI_Mprobe(from, 5, WORLD, &message, &statuses[0]);
        CHECK(count_of(&statuses[0], MPI_BYTE) == size);
        MPI_Imrecv(in, size + 8, MPI_BYTE, &message, &requests[0]);
    }
    MPI_Waitall(2, requests, statuses);
    CHECK(statuses[0].MPI_SOURCE == from && statuses[0].MPI_TAG == 5);
    CHECK(count_of(&statuses[0], MPI_BYTE) == size);
    CHECK(has_pattern(in, size, from) && in[size] == 0);
    free(out);
    free(in);
}

static void wildcards_keep_each_senders_order(void)
{
    enum { EACH = 3 * LENGTH(SIZES), LARGEST = 5 << 20 };
    unsigned char *bytes = pattern(LARGEST, rank);
    if (rank == 0) {
        int *expected = calloc(ranks, sizeof *expected);
        for (int i = 0; i < EACH * (ranks - 1); i++) {
            MPI_Status status;
            MPI_Recv(bytes, LARGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
            int size = SIZES[status.MPI_TAG * 7 % LENGTH(SIZES)];
            CHECK(status.MPI_TAG == expected[status.MPI_SOURCE]++);
            CHECK(count_of(&status, MPI_BYTE) == size);
            CHECK(has_pattern(bytes, size, status.MPI_SOURCE));
        }
        free(expected);
    } else {
        MPI_Request requests[EACH];
        MPI_Status statuses[EACH];
        for (int tag = 0; tag < EACH; tag++)
            MPI_Isend(bytes, SIZES[tag * 7 % LENGTH(SIZES)], MPI_BYTE, 0, tag, WORLD,
                      &requests[tag]);
        MPI_Waitall(EACH, requests, statuses);
    }
    MPI_Barrier(WORLD);
    free(bytes);
}

/* More unexpected data than a receiver will hold, and it wants the last message first. */
static void flood_is_received_in_reverse(void)
{
    enum { COUNT = 10000, SIZE = 8000 };
    static MPI_Request requests[COUNT];
    static MPI_Status statuses[COUNT];
    if (rank == 0) {
        unsigned char *bytes = pattern(SIZE + COUNT, 0);
        for (int tag = 0; tag < COUNT; tag++)
            MPI_Isend(bytes + tag, SIZE, MPI_BYTE, 1, tag, WORLD, &requests[tag]);
        MPI_Waitall(COUNT, requests, statuses);
        free(bytes);
    } else if (rank == 1) {
        unsigned char(*bytes)[SIZE] = (void *)zeroed(COUNT * SIZE);
        MPI_Recv(bytes[COUNT - 1], SIZE, MPI_BYTE, 0, COUNT - 1, WORLD, MPI_STATUS_IGNORE);
        for (int tag = COUNT - 2; tag >= 0; tag--)
            MPI_Irecv(bytes[tag], SIZE, MPI_BYTE, 0, tag, WORLD, &requests[tag]);
        MPI_Waitall(COUNT - 1, requests, statuses);
        for (int tag = 0; tag < COUNT; tag++)
            for (int at = 0; at < SIZE; at += 19)
                CHECK(bytes[tag][at] == pattern_byte(tag + at, 0));
        free(bytes);
    }
    MPI_Barrier(WORLD);
}

static void synchronous_send_waits_for_its_receive(void)
{
    int out = rank, in = -1, done;
    MPI_Request request;
    MPI_Issend(&out, 1, MPI_INT, next_rank(), 6, WORLD, &request);
    MPI_Probe(previous_rank(), 6, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&in, 1, MPI_INT, previous_rank(), 6, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(in == previous_rank());
}

static void cancelled_receive_takes_no_message(void)
{
    int untouched = -1, in = -1, cancelled;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&untouched, 1, MPI_INT, previous_rank(), 7, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, next_rank(), 7, &in, 1, MPI_INT, previous_rank(), 7, WORLD,
                 &status);
    CHECK(cancelled && untouched == -1 && in == previous_rank());
}

/* The message comes while rank 0 is outside the library. Either outcome of the cancel is right. */
static void late_cancel_loses_no_message(void)
{
    int in = -1, cancelled, waits = 0;
    MPI_Request request;
    MPI_Status status;
    if (rank == 0)
        MPI_Irecv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 70, WORLD, &request);
    MPI_Barrier(WORLD);
    if (rank == 1) {
        usleep(50000);
        MPI_Send(&rank, 1, MPI_INT, 0, 70, WORLD);
    } else if (rank == 0) {
        usleep(600000);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        for (double end = MPI_Wtime() + 20; cancelled && !waits && MPI_Wtime() < end;)
            MPI_Iprobe(1, 70, WORLD, &waits, MPI_STATUS_IGNORE);
        if (waits)
            MPI_Recv(&in, 1, MPI_INT, 1, 70, WORLD, MPI_STATUS_IGNORE);
        CHECK(waits == cancelled && in == 1);
    }
}

static void truncation_is_an_error_for_the_receiver_only(int size)
{
    unsigned char *out = pattern(size, rank), *in = zeroed(size);
    MPI_Request request;
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, size, MPI_BYTE, next_rank(), 8, WORLD, &request);
    MPI_Error_class(MPI_Recv(in, size / 2, MPI_BYTE, previous_rank(), 8, WORLD, MPI_STATUS_IGNORE),
                    &class);
    CHECK(class == MPI_ERR_TRUNCATE);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    for (int at = size / 2; at < size; at++)
        CHECK(in[at] == 0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(out);
    free(in);
}

static void collectives_agree(int size)
{
    unsigned char *mine = pattern(size, rank), *all = zeroed((size_t)size * ranks);
    MPI_Allgather(mine, size, MPI_BYTE, all, size, MPI_BYTE, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, mine, size, MPI_BYTE, MPI_BXOR, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        CHECK(has_pattern(all + (size_t)peer * size, size, peer));
        for (int at = 0; at < size; at++)
            mine[at] ^= pattern_byte(at, peer);
    }
    for (int at = 0; at < size; at++)
        CHECK(mine[at] == 0);
    free(mine);
    free(all);
}

int main(void)
{
    start_mpi(MPI_THREAD_SINGLE);
    for (int i = 0; i < LENGTH(SIZES); i++) {
        for (int distance = 0; distance < 2; distance++)
            for (int receive_first = 0; receive_first < 2; receive_first++) {
                arrives_intact(MPI_Isend, SIZES[i], distance, receive_first);
                arrives_intact(MPI_Issend, SIZES[i], distance, receive_first);
            }
        collectives_agree(SIZES[i]);
        if (SIZES[i] > 1)
            truncation_is_an_error_for_the_receiver_only(SIZES[i]);
    }
    MPI_Barrier(WORLD);
    wildcards_keep_each_senders_order();
    flood_is_received_in_reverse();
    synchronous_send_waits_for_its_receive();
    cancelled_receive_takes_no_message();
    late_cancel_loses_no_message();
    return MPI_Finalize();
}
