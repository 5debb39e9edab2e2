/* A plain MPI program: heat along a rod, by Jacobi iteration with a halo exchange. It is for a
 * few ranks, as the steps grow with the square of their number.
 *
 *   mpicc halo.c -lm -o halo
 *   ucr run mpirun -n 4 ./halo
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { CELLS = 12, MOST_STEPS = 1000000 };

int main(int argc, char **argv)
{
    int rank, size, steps = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int left = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int right = rank < size - 1 ? rank + 1 : MPI_PROC_NULL;

    /* The first and last cells are the neighbours'. The rod's ends are held at 0 and 1. */
    double heat[CELLS + 2] = {0}, next[CELLS + 2], change = 1;
    if (right == MPI_PROC_NULL)
        heat[CELLS + 1] = 1;

    while (change > 1e-9 && steps++ < MOST_STEPS) {
        MPI_Sendrecv(&heat[1], 1, MPI_DOUBLE, left, 0, &heat[CELLS + 1], 1, MPI_DOUBLE, right, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(&heat[CELLS], 1, MPI_DOUBLE, right, 1, &heat[0], 1, MPI_DOUBLE, left, 1,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        change = 0;
        for (int i = 1; i <= CELLS; i++) {
            next[i] = (heat[i - 1] + heat[i + 1]) / 2;
            change = fmax(change, fabs(next[i] - heat[i]));
        }
        memcpy(&heat[1], &next[1], CELLS * sizeof(double));
        MPI_Allreduce(MPI_IN_PLACE, &change, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }

    /* The steady state is a straight line. */
    double error = 0;
    for (int i = 1; i <= CELLS; i++)
        error = fmax(error, fabs(heat[i] - (rank * CELLS + i) / (size * CELLS + 1.0)));
    MPI_Allreduce(MPI_IN_PLACE, &error, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    int wrong = error > 1e-3;
    if (rank == 0)
        printf("%s after %d steps, %.1e from the exact answer\n", wrong ? "wrong" : "converged",
               steps, error);
    MPI_Finalize();
    return wrong;
}
