/* Ranks finalize at different times: each sends to the next and leaves at once, and the next turns
 * to those messages only later. The pauses shape the scenario; nothing asserts on time. */
#include <mpi.h>
#include <unistd.h>

#include "ranks.h"

enum { SHORT = 100, SHORT_COUNT = 50, LONG = 3 << 20, PAUSE_US = 150000 };

int main(void)
{
    start_mpi(MPI_THREAD_SINGLE);
    if (rank > 0) {
        unsigned char *in = zeroed(LONG);
        usleep(PAUSE_US);
        MPI_Recv(in, LONG, MPI_BYTE, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, LONG, rank - 1));
        usleep(PAUSE_US);
        for (int tag = 1; tag <= SHORT_COUNT; tag++) {
            MPI_Recv(in, SHORT, MPI_BYTE, rank - 1, tag, WORLD, MPI_STATUS_IGNORE);
            CHECK(has_pattern(in, SHORT, tag));
        }
    }
    if (rank < ranks - 1) {
        MPI_Send(pattern(LONG, rank), LONG, MPI_BYTE, rank + 1, 0, WORLD);
        for (int tag = 1; tag <= SHORT_COUNT; tag++)
            MPI_Send(pattern(SHORT, tag), SHORT, MPI_BYTE, rank + 1, tag, WORLD);
    }
    return MPI_Finalize();
}
