/* One-sided communication under each kind of synchronisation.
 *
 *   windows create|allocate|dynamic|shared */
#include <mpi.h>
#include <stddef.h>
#include <string.h>

#include "ranks.h"

enum { LARGEST = (1 << 20) + 5, TURNS = 20, SUMS = 3000 };
static const int SIZES[] = {1, 8, 1000, 20000, LARGEST};

struct memory {
    long counter, guarded, winner, sums[SUMS];
    unsigned char bytes[LARGEST];
};

static struct memory *mine;
static MPI_Win window;
static MPI_Aint *bases; /* zero except in a dynamic window */

#define AT(peer, field) (peer), (bases[peer] + (MPI_Aint)offsetof(struct memory, field))

static void open_window(const char *flavour)
{
    static struct memory storage;
    MPI_Aint base = 0;
    mine = &storage;
    if (!strcmp(flavour, "create")) {
        MPI_Win_create(mine, sizeof *mine, 1, MPI_INFO_NULL, WORLD, &window);
    } else if (!strcmp(flavour, "allocate")) {
        MPI_Win_allocate(sizeof *mine, 1, MPI_INFO_NULL, WORLD, &mine, &window);
    } else if (!strcmp(flavour, "shared")) {
        MPI_Win_allocate_shared(sizeof *mine, 1, MPI_INFO_NULL, WORLD, &mine, &window);
    } else {
        CHECK(!strcmp(flavour, "dynamic"));
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
        MPI_Win_attach(window, mine, sizeof *mine);
        MPI_Get_address(mine, &base);
    }
    memset(mine, 0, sizeof *mine);
    bases = calloc(ranks, sizeof *bases);
    MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
}

static void fences_separate_put_from_get(int size)
{
    unsigned char *out = pattern(size, rank + size), *in = zeroed(size);
    MPI_Win_fence(0, window);
    MPI_Put(out, size, MPI_BYTE, AT(next_rank(), bytes), size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(has_pattern(mine->bytes, size, previous_rank() + size));
    MPI_Get(in, size, MPI_BYTE, AT(next_rank(), bytes), size, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(has_pattern(in, size, rank + size));
    free(out);
    free(in);
}

static void wait_sees_the_neighbours_put(int size)
{
    unsigned char *out = pattern(size, rank + 100);
    MPI_Group world, origin, target;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, (int[]){previous_rank()}, &origin);
    MPI_Group_incl(world, 1, (int[]){next_rank()}, &target);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Put(out, size, MPI_BYTE, AT(next_rank(), bytes), size, MPI_BYTE, window);
    MPI_Win_complete(window);
    MPI_Win_wait(window);
    CHECK(has_pattern(mine->bytes, size, previous_rank() + 100));
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
    MPI_Group_free(&world);
    free(out);
}

static void flush_means_remote_completion(int size)
{
    unsigned char *out = pattern(size, rank + 200), *in = zeroed(size);
    MPI_Request request;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    MPI_Put(out, size, MPI_BYTE, AT(next_rank(), bytes), size, MPI_BYTE, window);
    MPI_Win_flush(next_rank(), window);
    MPI_Barrier(WORLD);
    MPI_Win_sync(window);
    CHECK(has_pattern(mine->bytes, size, previous_rank() + 200));
    MPI_Rget(in, size, MPI_BYTE, AT(next_rank(), bytes), size, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, size, rank + 200));
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);
    free(out);
    free(in);
}

static void accumulates_keep_their_order(int size, int lock)
{
    unsigned char *first = pattern(size, rank + 300), *second = pattern(size, rank + 400);
    unsigned char *old = zeroed(size), last = 7;
    MPI_Datatype byte = MPI_UNSIGNED_CHAR;
    MPI_Win_lock(lock, next_rank(), 0, window);
    MPI_Accumulate(first, size, byte, AT(next_rank(), bytes), size, byte, MPI_REPLACE, window);
    MPI_Get_accumulate(second, size, byte, old, size, byte, AT(next_rank(), bytes), size, byte,
                       MPI_REPLACE, window);
    MPI_Accumulate(&last, 1, byte, AT(next_rank(), bytes) + size - 1, 1, byte, MPI_REPLACE, window);
    MPI_Win_unlock(next_rank(), window);
    CHECK(has_pattern(old, size, rank + 300));
    MPI_Barrier(WORLD);
    CHECK(has_pattern(mine->bytes, size - 1, previous_rank() + 400));
    CHECK(mine->bytes[size - 1] == last);
    MPI_Barrier(WORLD);
    free(first);
    free(second);
    free(old);
}

static void exclusive_lock_excludes(void)
{
    for (int turn = 0; turn < TURNS; turn++) {
        long value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_LONG, AT(0, guarded), 1, MPI_LONG, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_LONG, AT(0, guarded), 1, MPI_LONG, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || mine->guarded == TURNS * ranks);
}

static void atomics_lose_no_update(void)
{
    static long addends[SUMS];
    long one = 1, zero = 0, me = rank + 1, ticket, tickets = 0, before, total = TURNS * ranks;
    for (int i = 0; i < SUMS; i++)
        addends[i] = i;
    MPI_Win_lock_all(0, window);
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, AT(0, counter), MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets += ticket;
    }
    MPI_Compare_and_swap(&me, &zero, &before, MPI_LONG, AT(0, winner), window);
    for (int peer = 0; peer < ranks; peer++)
        MPI_Accumulate(addends, SUMS, MPI_LONG, AT(peer, sums), SUMS, MPI_LONG, MPI_SUM, window);
    MPI_Win_unlock_all(window);

    long results[] = {tickets, before == 0};
    MPI_Allreduce(MPI_IN_PLACE, results, 2, MPI_LONG, MPI_SUM, WORLD);
    CHECK(results[0] == total * (total - 1) / 2 && results[1] == 1);
    CHECK(rank != 0 || mine->counter == total);
    for (int i = 0; i < SUMS; i++)
        CHECK(mine->sums[i] == (long)i * ranks);
}

int main(int argc, char **argv)
{
    start_mpi(MPI_THREAD_SINGLE);
    CHECK(argc == 2);
    open_window(argv[1]);
    for (int i = 0; i < LENGTH(SIZES); i++) {
        fences_separate_put_from_get(SIZES[i]);
        wait_sees_the_neighbours_put(SIZES[i]);
        flush_means_remote_completion(SIZES[i]);
        accumulates_keep_their_order(SIZES[i], MPI_LOCK_SHARED);
        accumulates_keep_their_order(SIZES[i], MPI_LOCK_EXCLUSIVE);
    }
    exclusive_lock_excludes();
    atomics_lose_no_update();
    if (!strcmp(argv[1], "dynamic"))
        MPI_Win_detach(window, mine);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
