/* MPI one-sided calls between device and host memory, with no context current. */
#include "buffers.h"

typedef enum { PUT_FENCE, GET_FENCE, PUT_LOCK, GET_LOCK, ACCESSES } WindowAccess;

static void run_row(MPI_Win window, Buffer target, Allocator allocator, WindowAccess access) {
    const char *names[] = {"put and fence", "get and fence", "put and unlock", "get and unlock"};
    bool put = access == PUT_FENCE || access == PUT_LOCK, fence = access <= GET_FENCE;
    unsigned seed =
        begin_row("%s, %s origin, %s window, %zu bytes", names[access], allocator_names[allocator],
                  allocator_names[target.allocator], target.size);
    Buffer origin = allocate(allocator, target.context, 0, target.size);
    Buffer mine = rank == 0 ? origin : target;
    if (put == (rank == 0)) fill(mine, seed);
    else poison(mine);

    if (fence) MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    else MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Aint offset = target.address - target.base;
        int size = target.size;
        if (!fence) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        if (put) MPI_Put((void *)origin.address, size, MPI_BYTE, 1, offset, size, MPI_BYTE, window);
        else MPI_Get((void *)origin.address, size, MPI_BYTE, 1, offset, size, MPI_BYTE, window);
        if (!fence) MPI_Win_unlock(1, window);
    }
    if (fence) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    else MPI_Barrier(MPI_COMM_WORLD);

    verify(current_context() == NULL, "the thread's context changed");
    check(mine, seed);
    release(origin);
}

CASE(window) {
    const Allocator allocators[] = {DEVICE, VIRTUAL, PAGEABLE};
    const size_t sizes[] = {8, 4 * MIB + 1};
    MUST(cuCtxSetCurrent(NULL));
    for (size_t exposed = 0; exposed < LENGTH(allocators); exposed++)
        for (size_t size = 0; size < LENGTH(sizes); size++) {
            begin_row("creating a %s window", allocator_names[allocators[exposed]]);
            Buffer target = allocate(allocators[exposed], primary, 24, sizes[size]);
            MPI_Win window;
            MPI_Win_create((void *)target.base, target.capacity, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                           &window);
            for (size_t origin = 0; origin < LENGTH(allocators); origin++)
                for (WindowAccess access = 0; access < ACCESSES; access++)
                    run_row(window, target, allocators[origin], access);
            MPI_Win_free(&window);
            release(target);
        }
}
