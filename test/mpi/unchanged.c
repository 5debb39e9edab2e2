/* What a program sees without UCR, and must see under `ucr run`. All ranks are on one host. */
#include <mpi.h>

#include "ranks.h"

/* Programs choose their GPU by their rank in this communicator. */
CASE(node_ranks)
{
    MPI_Comm host;
    int neighbours;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    CHECK(neighbours == ranks);
    MPI_Comm_free(&host);
}

/* As Fortran's coarrays use it: many small regions, attached in no order. */
CASE(dynamic_window)
{
    static const int order[] = {1, 2, 0, 3};
    enum { REGIONS = LENGTH(order) };
    int *regions[REGIONS];
    MPI_Aint mine[REGIONS], theirs[REGIONS];
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < REGIONS; i++) {
        regions[i] = (int *)zeroed(sizeof(int));
        *regions[i] = rank * REGIONS + i;
        MPI_Get_address(regions[i], &mine[i]);
    }
    for (int i = 0; i < REGIONS; i++)
        MPI_Win_attach(window, regions[order[i]], sizeof(int));
    MPI_Sendrecv(mine, REGIONS, MPI_AINT, previous_rank(), 0, theirs, REGIONS, MPI_AINT,
                 next_rank(), 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0, value; i < REGIONS; i++) {
        MPI_Win_lock(MPI_LOCK_SHARED, next_rank(), 0, window);
        MPI_Get(&value, 1, MPI_INT, next_rank(), theirs[i], 1, MPI_INT, window);
        MPI_Win_unlock(next_rank(), window);
        CHECK(value == next_rank() * REGIONS + i);
    }
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    const Case **chosen = choose_cases(argv + 1);
    CHECK(argc == 2);
    start_mpi(MPI_THREAD_SINGLE);
    return run_ranks(chosen);
}
