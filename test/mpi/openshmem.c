/* OpenSHMEM on the symmetric heap and on static data.
 *
 *   openshmem [mapped]     with "mapped", shmem_ptr must reach the other PEs' heaps */
#include <shmem.h>
#include <string.h>

#include "ranks.h"

enum { LARGEST = (1 << 20) + 5, TURNS = 50 };
static const int SIZES[] = {1, 8, 1000, 20000, LARGEST};

struct memory {
    long flag, counter, tickets, winner, winners, swapped;
    unsigned long bits;
    int narrow;
    unsigned char bytes[LARGEST];
};

static void put_is_read_back(struct memory *memory, int size)
{
    unsigned char *out = pattern(size, rank), *in = zeroed(size);
    shmem_putmem_nbi(memory->bytes, out, size, next_rank());
    shmem_barrier_all();
    CHECK(has_pattern(memory->bytes, size, previous_rank()));
    shmem_getmem(in, memory->bytes, size, next_rank());
    CHECK(has_pattern(in, size, rank));
    shmem_barrier_all();
    free(out);
    free(in);
}

/* No quiet follows the puts: they must leave by themselves, and in the fence's order. */
static void flag_arrives_after_its_data(struct memory *memory, int size)
{
    unsigned char *out = pattern(size, rank + 100);
    shmem_putmem(memory->bytes, out, size, next_rank());
    memset(out, 0, size);
    shmem_fence();
    shmem_long_p(&memory->flag, size, next_rank());
    shmem_long_wait_until(&memory->flag, SHMEM_CMP_EQ, size);
    CHECK(has_pattern(memory->bytes, size, previous_rank() + 100));
    shmem_barrier_all();
    free(out);
}

static void atomics_lose_no_update(struct memory *memory)
{
    long total = TURNS * ranks;
    for (int turn = 0; turn < TURNS; turn++) {
        shmem_long_atomic_add(&memory->tickets, shmem_long_atomic_fetch_inc(&memory->counter, 0), 0);
        shmem_int_atomic_add(&memory->narrow, -3, 0);
    }
    if (shmem_long_atomic_compare_swap(&memory->winner, 0, rank + 1, 0) == 0)
        shmem_long_atomic_inc(&memory->winners, 0);
    shmem_ulong_atomic_or(&memory->bits, 3ul << 2 * rank, 0);
    shmem_quiet();
    CHECK((shmem_ulong_atomic_fetch_xor(&memory->bits, 2ul << 2 * rank, 0) >> 2 * rank & 3) == 3);
    CHECK((shmem_ulong_atomic_fetch_and(&memory->bits, ~(1ul << 2 * rank), 0) >> 2 * rank & 3) == 1);
    CHECK(shmem_long_atomic_swap(&memory->swapped, rank + 1, next_rank()) == 0);
    shmem_barrier_all();

    CHECK(memory->swapped == previous_rank() + 1);
    CHECK(shmem_long_atomic_fetch(&memory->counter, 0) == total);
    CHECK(shmem_long_g(&memory->tickets, 0) == total * (total - 1) / 2);
    CHECK(shmem_int_g(&memory->narrow, 0) == -3 * total);
    CHECK(shmem_long_g(&memory->winners, 0) == 1 && shmem_ulong_g(&memory->bits, 0) == 0);
    shmem_barrier_all();
}

static void pointer_reaches_the_neighbour(struct memory *memory, int required)
{
    long *theirs = shmem_ptr(&memory->flag, next_rank());
    CHECK(shmem_ptr(&memory->flag, rank) == &memory->flag);
    CHECK(theirs || !required);
    if (theirs)
        *theirs = -rank - 1;
    else
        shmem_long_p(&memory->flag, -rank - 1, next_rank());
    shmem_barrier_all();
    CHECK(memory->flag == -previous_rank() - 1);
}

int main(int argc, char **argv)
{
    static struct memory in_static_data;
    shmem_init();
    rank = shmem_my_pe();
    ranks = shmem_n_pes();
    struct memory *on_heap = shmem_calloc(1, sizeof *on_heap), *both[] = {on_heap, &in_static_data};
    CHECK(on_heap);
    for (int place = 0; place < LENGTH(both); place++) {
        shmem_barrier_all();
        for (int i = 0; i < LENGTH(SIZES); i++) {
            put_is_read_back(both[place], SIZES[i]);
            flag_arrives_after_its_data(both[place], SIZES[i]);
        }
        atomics_lose_no_update(both[place]);
    }
    pointer_reaches_the_neighbour(on_heap, argc > 1 && !strcmp(argv[1], "mapped"));
    shmem_free(on_heap);
    shmem_finalize();
    return 0;
}
