/* Passive-target operations finish while the target makes no MPI call: rank 0 only watches its
 * own memory until every other rank has locked it, added to it, unlocked it and said so. */
#include <mpi.h>
#include <unistd.h>

#include "ranks.h"

enum { SUM, FINISHED, WORDS, PATIENCE_MS = 20000 };

int main(void)
{
    static volatile long words[WORDS];
    long one = 1, before;
    MPI_Win window;
    start_mpi(MPI_THREAD_SINGLE);
    MPI_Win_create((void *)words, sizeof words, sizeof *words, MPI_INFO_NULL, WORLD, &window);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        for (int waited = 0; words[FINISHED] < ranks - 1; waited++) {
            CHECK(waited < PATIENCE_MS);
            usleep(1000);
        }
        CHECK(words[SUM] == ranks - 1);
    } else {
        for (int word = 0; word < WORDS; word++) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
            MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, word, MPI_SUM, window);
            MPI_Win_unlock(0, window);
        }
    }
    MPI_Win_free(&window);
    return MPI_Finalize();
}
