/* The link through MPI. Errors are fatal, as MPI's default handler makes them. */
#include "bench.h"

#include <mpi.h>

int rank;

static MPI_Request requests[MOST_POSTED];
static int posted;

void link_start(void) {}

void link_open(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
}

void link_close(void) { MPI_Finalize(); }

void link_send(const void *buffer, size_t size, int tag)
{
    MPI_Send(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD);
}

void link_receive(void *buffer, size_t size, int tag)
{
    MPI_Recv(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

void link_post_send(const void *buffer, size_t size, int tag)
{
    MPI_Isend(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void link_post_receive(void *buffer, size_t size, int tag)
{
    MPI_Irecv(buffer, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void link_wait_all(void)
{
    MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
    posted = 0;
}

long link_share(long value)
{
    value = rank == 0 ? value : 0;
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return value;
}
