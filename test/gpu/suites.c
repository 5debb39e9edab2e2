/* mpirun -n 2 suites SUITE...: several suites share a launch because contexts are slow to make. */
#include "suites.h"
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    start_rows(&count, &arguments);
    Context primary = retain_primary(0);
    for (int index = 1; index < count; index++) {
        void (*suite)(Context) = NULL;
#define FIND(name) \
    if (strcmp(arguments[index], #name) == 0) suite = name;
        SUITES(FIND)
        if (!verify(suite, "no suite is called %s", arguments[index])) continue;
        double start = MPI_Wtime();
        MUST(cuCtxSetCurrent(primary));
        suite(primary);
        if (rank == 0) printf("%s took %.1f s\n", arguments[index], MPI_Wtime() - start);
    }
    return finish_rows();
}
